"""A run in Weights & Biases."""

import html
import inspect
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from nnxfit._base import checks
from nnxfit._compat.log_files import last_offline_step
from nnxfit._report.loggers import Status
from nnxfit._report.series import Histogram, Media, Names, Point
from nnxfit._report.tracker import RunInfo, import_extra
from nnxfit._store.runs import ENDED

_SET_BY_FIT = ("id", "resume", "reinit", "config")


class WandB:
    """Sends a run's hparams, curves, media and final status to Weights & Biases. Needs the extra `wandb`.

    A resumed run continues the same W&B run.

    Args:
        project: the project's name. None means W&B's current setting.
        **options: passed to `wandb.init`, such as `entity`, `name`, `group`, `tags` and `mode="offline"`.

    >>> from pathlib import Path
    >>> from nnxfit import fit, loggers
    >>> model, data = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), (np.eye(2), np.arange(2))
    >>> run = fit(model, data, num_epochs=1, loggers=[loggers.WandB("demo", mode="offline")], progress=False)
    >>> len(list(Path("wandb").glob("offline-run-*/*.wandb")))  # for `wandb sync` to upload later
    1
    """

    def __init__(self, project: str | None = None, **options: object) -> None:
        known = inspect.signature(import_extra("wandb").init).parameters
        if project is not None and not isinstance(project, str):
            raise TypeError(
                f"project must be a name, got {checks.brief(project)}. To use your own W&B run, pass it directly in "
                "loggers=."
            )
        for name in options:
            if name in _SET_BY_FIT:
                raise TypeError(f"WandB sets {name} itself, from fit's hparams and resume. Leave it out.")
            if name not in known:
                raise TypeError(f"WandB passes its options to wandb.init, which has no {name!r}.")
        self.options = {"project": project, **options}


class WandBRun:
    """It is a run of its own, and leaves `wandb.run` alone."""

    def __init__(self, settings: WandB, info: RunInfo) -> None:
        self._wandb, self._settings, self._info = import_extra("wandb"), settings, info
        self._names = Names(_accepted, ["epoch", "status"])
        self._is_open, self._last_step = False, -1

    def connect(self) -> None:
        if not self._is_open:
            options = {"name": self._info.name, "allow_val_change": True, **self._settings.options}
            config = Names(_accepted).rename(self._info.hparams)
            self._run = self._wandb.init(
                **options, id=self._info.id, resume="allow", reinit="create_new", config=config
            )
            self._is_open = True
        self._last_step = self._run.step - 1
        if self._run.offline and not self._run.disabled:  # with no server to ask, each attempt starts a file of its own
            self._last_step = max(self._last_step, last_offline_step(Path(self._run.dir).parents[1], self._info.id))

    def send(self, points: Sequence[Point]) -> None:
        for point in points:
            values = self._names.rename(point.scalars)
            if point.step > self._last_step:
                values |= self._names.rename({name: self._wrapped(item) for name, item in point.media.items()})
                epoch = {} if point.epoch is None else {"epoch": point.epoch}
                self._run.log(values | epoch, step=point.step, commit=True)
                self._last_step = point.step
            elif point.step == self._last_step:  # W&B cannot add to a step
                self._run.summary.update(values)

    def end(self, status: Status) -> None:
        self._run.summary["status"] = status.status
        self._run.finish(exit_code=0 if status.status in ENDED else 1)

    def _wrapped(self, item: Media) -> object:
        if isinstance(item, Histogram):
            return self._wandb.Histogram(np_histogram=(item.counts, item.edges))
        if isinstance(item, str):
            return self._wandb.Html(f"<pre>{html.escape(item)}</pre>")
        return self._wandb.Image(Image.fromarray(item))


def _accepted(name: str, taken: set[str]) -> str:
    """W&B overwrites or hides the names that start with an underscore."""
    return f"'{name}" if name.startswith("_") else name
