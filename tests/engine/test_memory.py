"""Steps that ask for more memory than any machine can address."""

import re
import traceback

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from helpers import Net, bare_fit, blobs, in_batches

from nnxfit import Period, Watch, evaluate

DATA = in_batches(blobs(96), 8)


class Greedy(nnx.Module):
    """In the mode `greedy_in`, it sorts 1 PiB of floats."""

    def __init__(self, greedy_in="training", inner=None):
        self.inner, self.greedy_in = inner or Net(), greedy_in

    def __call__(self, x, train):
        if train == (self.greedy_in == "training"):
            x += jnp.sort(jnp.sin(x[0, 0] + jax.lax.broadcasted_iota(jnp.float32, (2**24, 2**24), 1)), 0).sum()
        return self.inner(x)


def message_of(model, **options):
    with pytest.raises(jax.errors.JaxRuntimeError, match="Out of memory") as caught:
        bare_fit(model, DATA, DATA[:1], optax.sgd(0.1), num_epochs=1, **options)
    return printed(caught.value)


def printed(error):
    message = "".join(traceback.format_exception_only(error))
    assert message.count("To need less") == 1
    return message


def named(message):
    return set(re.findall(r"batch_size|microbatches=\d+|compute_dtype|nnx.remat|remat=True|fsdp|mesh=", message))


@pytest.mark.lower_bounds
@pytest.mark.parametrize("options", [{}, {"steps_per_call": 1}, {"callbacks": Watch(every=Period(steps=3))}])
def test_the_error_says_what_training_needs_and_what_lowers_it(options):
    message = message_of(Greedy(), **options)
    asked = int(re.search(r"allocating (\d+) bytes", message)[1])
    assert f"The training step, on a batch of 8 examples, needs {asked / 2**40:,.1f} TiB on each device" in message
    assert named(message) == {"batch_size", "microbatches=2", "compute_dtype", "nnx.remat", "fsdp", "mesh="}


def test_options_that_are_taken_or_refused_are_not_named():
    model = Greedy(inner=Net(stateful=True))
    model.remat = True
    assert named(message_of(model, compute_dtype=jnp.bfloat16)) == {"batch_size", "fsdp", "mesh="}


@pytest.mark.filterwarnings("ignore:With microbatches")
def test_the_plain_engine_gives_the_size_of_the_state():
    model = Greedy(inner=nnx.Linear(6, 3, rngs=nnx.Rngs(0)))
    model.remat = False
    message = message_of(model, engine="nnx.jit", microbatches=2)
    assert f"needs {4 * (6 * 3 + 3 + 1)} bytes on each device for its state" in message  # with the optimizer's count
    assert {"microbatches=4", "remat=True"} <= named(message)


def test_evaluation_names_only_what_applies_to_it():
    with pytest.raises(jax.errors.JaxRuntimeError) as caught:
        evaluate(Greedy("evaluation"), DATA)
    for message in (printed(caught.value), message_of(Greedy("evaluation"))):
        assert re.search(r"The evaluation step, on a batch of 8 examples, needs \S+ TiB", message)
        assert named(message) == {"batch_size", "fsdp", "mesh="}
