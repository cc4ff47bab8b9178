"""Train and eval steps: NNX code that mutates, and that works under a plain `nnx.jit` too."""
