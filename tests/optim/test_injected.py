"""The parts that inject_hyperparams builds are checked like any others."""

import optax
import pytest
from helpers import bare_fit, blobs, linear

from nnxfit._compat.optax_parts import anatomy
from nnxfit.optim import constrain, ema, positive


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (lambda rate: optax.chain(ema(), optax.sgd(rate)), "ema must be last"),
        (lambda rate: optax.chain(constrain(positive), optax.sgd(rate)), "constrain must come after"),
        (lambda rate: optax.chain(optax.MultiSteps(optax.sgd(rate), 2), ema()), "Outside optax.MultiSteps"),
        (lambda rate: optax.contrib.mechanize(optax.chain(optax.sgd(rate), ema())), "mechanize, which is around it"),
    ],
)
def test_a_wrong_order_is_refused(factory, message):
    with pytest.raises(ValueError, match=message):
        bare_fit(linear(), blobs(), None, optax.inject_hyperparams(factory)(0.1))


def test_the_description_that_resume_points_store_leaves_injected_settings_out():
    tx = optax.chain(optax.clip(1.0), optax.inject_hyperparams(optax.adam)(0.1))
    assert anatomy(tx).describe() == ["clip(max_delta=1.0)", "inject_hyperparams()"]
