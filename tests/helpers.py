"""Small models and data, and the plain loop and NumPy that results are checked against."""

import contextlib
import functools
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import nnxfit

ROOT = Path(__file__).parent.parent
FASHION_MNIST = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))

quiet_fit = functools.partial(nnxfit.fit, progress=False)
bare_fit = functools.partial(quiet_fit, ckpt_dir=None, log_dir=None)


def initializer(seed):
    """JAX's own initializers compile for each shape, which would be most of the suite's time."""
    random = np.random.default_rng(seed)
    return lambda key, shape, dtype=jnp.float32: jnp.asarray(
        (random.standard_normal(shape) / np.sqrt(np.prod(shape[:-1]))).astype(dtype)
    )


def linear(inputs=6, outputs=3, seed=0, **options):
    return nnx.Linear(inputs, outputs, kernel_init=initializer(seed), rngs=nnx.Rngs(0), **options)


class Net(nnx.Module):
    """With `stateful`, it has BatchNorm and Dropout."""

    def __init__(self, outputs=3, seed=0, *, stateful=False, width=8, inputs=6, **options):
        # A bias before BatchNorm has no gradient but noise, and would drift.
        self.hidden = linear(inputs, width, seed, use_bias=not stateful, **options)
        self.norm = nnx.BatchNorm(width, momentum=0.9, rngs=nnx.Rngs(0)) if stateful else None
        self.dropout = nnx.Dropout(0.2, rngs=nnx.Rngs(seed)) if stateful else None
        self.head = linear(width, outputs, seed + 1, **options)

    def __call__(self, x):
        x = self.hidden(x)
        if self.norm is not None:
            x = self.dropout(self.norm(x))
        return self.head(jnp.tanh(x))


class ConvNet(nnx.Module):
    def __init__(self):
        self.conv = nnx.Conv(1, 4, (2, 2), use_bias=False, kernel_init=initializer(0), rngs=nnx.Rngs(0))
        self.rest = Net(stateful=True, inputs=4)

    def __call__(self, x):
        x = nnx.max_pool(self.conv(x.reshape(-1, 3, 2, 1)), (2, 2), (2, 2))
        return self.rest(x.reshape(len(x), -1))


def blobs(count=50, seed=0, classes=3):
    random = np.random.default_rng(seed)
    labels = random.integers(classes, size=count).astype(np.int32)
    centres = np.random.default_rng(99).standard_normal((classes, 6))
    return (centres[labels] + random.standard_normal((count, 6))).astype(np.float32), labels


def in_batches(data, size=16):
    return [tuple(array[i : i + size] for array in data) for i in range(0, len(data[0]), size)]


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), labels).mean()


def objective(model, batch, clock):
    return cross_entropy(model(batch[0]), batch[1])


def plain_loop(model, tx, batches, loss=cross_entropy, wrt=nnx.Param):
    """What a user would write. Returns each step's loss."""
    optimizer = nnx.Optimizer(model, tx, wrt=wrt)

    @nnx.jit
    def step(model, optimizer, x, y):
        value, grads = nnx.value_and_grad(lambda m: loss(m(x), y), argnums=nnx.DiffState(0, wrt))(model)
        optimizer.update(model, grads)
        return value

    return [float(step(model, optimizer, x, y)) for x, y in batches]


def numpy_scores(logits, labels):
    logits = np.asarray(logits, np.float64)
    losses = np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(labels)), labels]
    return {"accuracy": np.mean(logits.argmax(1) == labels), "loss": losses.mean()}


def weights(node, only=...):
    def plain(leaf):
        is_key = jax.dtypes.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key)
        return np.array(jax.random.key_data(leaf) if is_key else leaf)

    return {jax.tree_util.keystr(path): plain(x) for path, x in jax.tree.leaves_with_path(nnx.state(node, only))}


def assert_same(actual, expected, tolerance=0.0):
    """Two NNX objects, or two results of `weights`."""
    actual, expected = (x if type(x) is dict else weights(x) for x in (actual, expected))
    assert actual.keys() == expected.keys()
    for name in expected:
        a, b = actual[name].astype(np.float64), expected[name].astype(np.float64)
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=False, err_msg=name)


def scalars(log_dir):
    """Each tag's (step, value) pairs, by TensorBoard's own reader."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(log_dir), {"scalars": 0}).Reload()
    return {tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def checkpoints(folder):
    return sorted(path.name for path in Path(folder).iterdir() if path.is_dir())


@contextlib.contextmanager
def compilations():
    """Collects the names of the programs that XLA compiles."""
    names = []

    def listen(event, seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def environment(**variables):
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])} | variables


def python(*arguments, returncode=0, timeout=540, **variables):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment(**variables), timeout=timeout)
    assert done.returncode == returncode, done.stdout[-6000:] + done.stderr[-3000:]
    return done.stdout


def join_two_processes(port, me):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        2,
        me,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=20,
    )


class Crash(Exception):
    pass


def crash_at(step):
    def crash(run):
        if run.step == step:
            raise Crash

    return nnxfit.Callback(crash, every=nnxfit.Period(steps=step))
