"""The learning-rate range test (Smith, "Cyclical Learning Rates for Training Neural Networks", 2017)."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh

from nnxfit._base import checks
from nnxfit._base.files import PathLike
from nnxfit._base.graph import without_sown
from nnxfit._base.period import Period
from nnxfit._base.task import Kind, Task
from nnxfit._engine.layout import BatchAxis
from nnxfit._report.figures import figure
from nnxfit._run.callbacks import Callback
from nnxfit._run.fit import fit
from nnxfit._run.run import Run
from nnxfit._types import Data, PyTree

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SMOOTHING = 0.9
_MIN_STEPS = 10


@dataclass(frozen=True)
class RangeTest:
    """The result of `find_lr`.

    Attributes:
        suggestion: a tenth of the rate at which the loss was lowest.
        rates: the rates that were tried.
        losses: the smoothed loss at each rate.
    """

    suggestion: float
    rates: np.ndarray = field(repr=False)
    losses: np.ndarray = field(repr=False)

    def plot(self, path: PathLike | None = None) -> "Figure":
        """Draws the curve, saves it to `path` if given, and returns the figure. Needs the extra `plot`."""
        with figure(path, size=(5.5, 3.5)) as drawn:
            (axes,) = drawn.axes
            axes.semilogx(self.rates, self.losses)
            axes.axvline(self.suggestion, color="grey", linestyle=":", label=f"suggested: {self.suggestion:.1e}")
            low, start = self.losses.min(), self.losses[:_MIN_STEPS].max()
            axes.set(
                xlabel="learning rate",
                ylabel="loss (smoothed)",
                ylim=(low - (start - low) / 10, start + (start - low) / 2),
            )
            axes.legend(frameon=False)
        return drawn


def find_lr(
    model: nnx.Module,
    train_ds: Data,
    make_tx: Callable[[optax.Schedule], optax.GradientTransformation] = optax.adam,
    *,
    low: float = 1e-6,
    high: float = 10.0,
    steps: int = 200,
    wrt: nnx.filterlib.Filter = nnx.Param,
    loss_fn: Callable[..., PyTree] | None = None,
    train_step: Callable[..., PyTree] | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    mesh: Mesh | None = None,
    batch_axis: BatchAxis = None,
    task: Task | Kind | None = None,
) -> RangeTest:
    """Finds a learning rate: trains a copy of the model at a growing rate, until the loss diverges.

    Args:
        model: any NNX module. It is not changed, and no file is written.
        train_ds: the training set, as for `fit`.
        make_tx: makes the optax transformation from a schedule, as `optax.adam` does.
        low: the first rate.
        high: the last rate. The rate grows by the same factor at each step.
        steps: how many rates to try.
        wrt: an NNX filter that picks the variables to train.
        loss_fn: as for `fit`.
        train_step: as for `fit`. It must report "loss".
        batch_size: as for `fit`.
        seed: as for `fit`.
        mesh: as for `fit`.
        batch_axis: as for `fit`.
        task: as for `fit`.

    Returns:
        An object with the `rates` that were tried, their smoothed `losses`, a `plot()` method, and a `suggestion`,
        which is a tenth of the rate with the lowest loss.

    >>> from nnxfit import find_lr
    >>> model, data = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), (np.eye(2), np.arange(2))
    >>> found = find_lr(model, data, optax.sgd, low=1e-3, high=1.0, steps=20)
    >>> round(found.suggestion, 3)  # the loss was still falling at the last rate
    0.1
    """
    checks.model(model, "find_lr(model, train_ds)")
    checks.function("make_tx", make_tx, "of a schedule, such as optax.adam")
    steps = checks.whole("steps", steps, _MIN_STEPS)
    if checks.positive("low", low) >= checks.positive("high", high):
        raise ValueError(f"low must be below high, got low={low} and high={high}.")
    losses: list[float] = []

    def note(run: Run) -> None:
        if "train/loss" not in run.metrics:
            raise ValueError(f"find_lr needs a step that reports 'loss', got {list(run.metrics)}.")
        gain = (1 - _SMOOTHING) / (1 - _SMOOTHING**run.step)
        earlier = losses[-1] if losses else 0.0
        losses.append(earlier + gain * (run.metrics["train/loss"] - earlier))
        if run.step > _MIN_STEPS and losses[-1] > (start := max(losses[:_MIN_STEPS])) + abs(start):
            run.stop()

    copy, each_step = without_sown(model), Period(steps=1)
    optimizer = nnx.Optimizer(copy, make_tx(optax.exponential_decay(low, steps - 1, high / low)), wrt=wrt)
    with suppress(FloatingPointError):
        fit(
            copy,
            train_ds,
            None,
            optimizer,
            loss_fn,
            eval_freq=each_step,
            batch_size=batch_size,
            train_step=train_step,
            until=Period(steps=steps),
            callbacks=[Callback(note, every=each_step)],
            seed=seed,
            mesh=mesh,
            batch_axis=batch_axis,
            task=task,
            ckpt_dir=None,
            log_dir=None,
            progress=False,
        )
    # The first few values are averages of too few batches to count.
    skipped = _MIN_STEPS // 2
    if len(losses) <= skipped + 1 or (lowest := skipped + int(np.argmin(losses[skipped:]))) == skipped:
        raise ValueError(f"The loss fell at no rate from {low:g} up. Try a smaller low=, and check the data.")
    rates = np.geomspace(low, high, steps)[: len(losses)]
    return RangeTest(float(rates[lowest] / 10), rates, np.array(losses))
