"""Schedules, averaged weights, constraints and preconditioners. All compose with `optax.chain`."""

from nnxfit.optim._average import averaged, ema
from nnxfit.optim._constraints import constrain, in_range, max_spectral_norm, positive
from nnxfit.optim._fisher import Preconditioner, diagonal_fisher, kronecker_fisher, precondition

__all__ = [
    "Preconditioner",
    "averaged",
    "constrain",
    "diagonal_fisher",
    "ema",
    "in_range",
    "kronecker_fisher",
    "max_spectral_norm",
    "positive",
    "precondition",
]
