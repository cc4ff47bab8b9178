"""Resume points store what an optimizer is made of. The expected text is what release 2449667 stored."""

import optax
import pytest

from nnxfit import optim
from nnxfit._compat.optax_parts import anatomy, stored_as
from nnxfit.optim._schedule import default_optimizer


@pytest.mark.parametrize(
    ("tx", "stored"),
    [
        (optim.ema(), "nnxfit.ema(debias=True, decay=0.999)"),
        (optim.ema(0, debias=False), "nnxfit.ema(debias=False, decay=0.0)"),
        (optim.constrain(optim.positive, only="a tag"), "nnxfit.constrain()"),
        (optim.precondition(optim.diagonal_fisher()), "nnxfit.precondition(sample_every=1)"),
        (optim.precondition(optim.kronecker_fisher(), sample_every=3), "nnxfit.precondition(sample_every=3)"),
        (default_optimizer(None), "nnxfit._follow_clock()"),
    ],
)
def test_our_transformations_keep_their_stored_text(tx, stored):
    assert anatomy(tx).describe()[-1] == stored


def test_the_names_of_a_function_and_its_variables_are_not_stored():
    renamed, added_later = 0.5, 2

    @stored_as("nnxfit.scale", factor=renamed)
    def update(updates, state, params=None):
        return renamed * added_later * updates, state

    tx = optax.chain(optax.GradientTransformation(optax.init_empty_state, update))
    assert anatomy(tx).describe() == ["nnxfit.scale(factor=0.5)"]
