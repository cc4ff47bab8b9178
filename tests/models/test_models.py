import itertools

import jax
import numpy as np
import pytest
from flax import nnx

from nnxfit.models import MLP, ConvNet, DnCNN, WideResNet


def describe(make, shape):
    def run(images):
        model = make(nnx.Rngs(0))
        return model(images), nnx.state(model, nnx.Param)

    outputs, params = jax.eval_shape(run, jax.ShapeDtypeStruct(shape, np.uint8))
    return outputs.shape, sum(leaf.size for leaf in jax.tree.leaves(params))


# Zagoruyko and Komodakis give 36.5M for 28-10, and 1.5M is the usual figure for 28-2. Both are for CIFAR-10.
@pytest.mark.parametrize(("width", "millions"), [(1, 0.4), (2, 1.5), (10, 36.5)])
def test_wide_resnets_have_the_published_sizes(width, millions):
    shape, count = describe(lambda rngs: WideResNet(3, 10, width=width, rngs=rngs), (2, 32, 32, 3))
    assert shape == (2, 10) and round(count / 1e6, 1) == millions
    assert count == {1: 369_498, 2: 1_467_610, 10: 36_479_194}[width]


@pytest.mark.parametrize(("filters", "pooling"), [(32, "max"), (64, "mean")])
def test_convnet(filters, pooling):
    widths = [1, *(filters * factor for factor in (1, 1, 2, 2, 4, 4))]
    expected = sum(9 * a * b + 2 * b for a, b in itertools.pairwise(widths)) + 4 * filters * 10 + 10
    assert describe(lambda rngs: ConvNet(1, 10, filters=filters, pooling=pooling, rngs=rngs), (2, 28, 28, 1)) == (
        (2, 10),
        expected,
    )


def test_dncnn_keeps_the_images_shape():
    expected = (9 * 64 + 64) + 4 * (9 * 64 * 64 + 2 * 64) + 9 * 64
    assert describe(lambda rngs: DnCNN(depth=6, rngs=rngs), (2, 9, 7, 1)) == ((2, 9, 7, 1), expected)


def test_uint8_images_are_scaled():
    model, images = MLP((4, 3), rngs=nnx.Rngs(0)), np.arange(8, dtype=np.uint8).reshape(2, 2, 2) * 30
    np.testing.assert_allclose(model(images), images.reshape(2, 4) / 255 @ model.layers[0].kernel[...], atol=1e-6)
