"""Made-up texts, and small language models that NumPy can follow."""

import jax.numpy as jnp
import numpy as np
from flax import nnx


def texts(count, longest, seed=0):
    """Lists of tokens below 9. The second is empty."""
    random = np.random.default_rng(seed)
    return [random.integers(9, size=0 if i == 1 else random.integers(1, longest + 1)).tolist() for i in range(count)]


class Causal(nnx.Module):
    """Each position sees its own token and the sum of those up to it."""

    def __init__(self):
        self.table = nnx.Param(jnp.asarray(np.random.default_rng(0).normal(size=(9, 9)), jnp.float32))

    def __call__(self, input_ids, attention_mask=None):
        rows = self.table[input_ids] * (1 if attention_mask is None else attention_mask[..., None])
        return rows + 0.1 * rows.cumsum(1)

    def in_numpy(self, ids):
        rows = np.asarray(self.table[...], np.float64)[ids]
        return rows + 0.1 * rows.cumsum(0)
