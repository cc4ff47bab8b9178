"""Each module has `build(name)` and `train(model, workload, train, test, tick, **options)`.

`train` returns the last test accuracy. Those that are also timed warm take `test=None` to score nothing,
and then call `tick()` as each epoch ends.
"""
