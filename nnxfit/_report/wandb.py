"""A run in Weights & Biases."""

import html
import inspect
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from nnxfit._base import checks
from nnxfit._compat.trackers import drop_wandb_exit_hook, last_offline_step, wandb_session
from nnxfit._report.loggers import Status
from nnxfit._report.series import Histogram, Media, Names, Point
from nnxfit._report.tracker import RunInfo
from nnxfit._store.runs import ENDED

_SET_BY_FIT = ("id", "resume", "reinit", "config")
_OWN_STEP = "_step"  # the step that W&B gives each row. It can only rise.


class WandB:
    """Sends a run's hparams, curves, media and final status to Weights & Biases. Needs the extra `wandb`.

    A resumed run continues the same W&B run. Under `wandb agent`, the rows go to the trial's run.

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
        known = inspect.signature(checks.import_extra("wandb", extra="wandb").init).parameters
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
    """A run of its own, which leaves `wandb.run` alone. A trial of a sweep has only one run, so there it uses that.

    A run of its own has `fit`'s steps as W&B's steps. In a trial's run, or one with `mode="shared"`, others log too,
    and W&B would drop a step lower than theirs. There W&B counts the rows, and the curves are drawn over `step`.
    """

    def __init__(self, settings: WandB, info: RunInfo) -> None:
        self._wandb = checks.import_extra("wandb", extra="wandb")
        self._options = settings.options
        self._info = info
        self._names = Names(_accepted, ["epoch", "status"])
        self._run: Any = None
        self._is_borrowed = False
        self._step_key = _OWN_STEP  # where the rows of this call of fit, and no others, have their step
        self._last_step = -1
        self._drawn_over_step: set[str] = set()

    def connect(self) -> None:
        if self._run is None:
            self._open()
        run, key = self._run, self._step_key
        known = run.step - 1 if key == _OWN_STEP else run.summary.get(key, -1)
        self._last_step = max(self._last_step, known, self._last_offline(key))

    def send(self, points: Sequence[Point]) -> None:
        for point in points:
            values: dict[str, object] = dict(self._names.rename(point.scalars))
            if point.step > self._last_step:
                media = self._names.rename(point.media)
                values |= {name: self._wrapped(item, name, point.step) for name, item in media.items()}
                self._log(values if point.epoch is None else values | {"epoch": point.epoch}, point.step)
                self._last_step = point.step
            elif point.step == self._last_step:  # W&B cannot add to a step
                self._run.summary.update(values)

    def end(self, status: Status) -> None:
        self._run.summary["status"] = status.status
        if not self._is_borrowed:
            self._run.finish(exit_code=0 if status.status in ENDED else 1)

    def drop_exit_hook(self) -> None:
        drop_wandb_exit_hook()

    def _open(self) -> None:
        session = wandb_session()
        is_trial = bool(session.settings.sweep_id or session.settings.launch)  # then the agent chooses the run's id
        config = Names(_accepted).rename(self._info.hparams)
        if is_trial and (run := session.most_recent_active_run) and self._options.get("mode") != "disabled":
            self._is_borrowed = True
            # W&B warns of each value that the sweep has set, even if it stays the same.
            changed = {name: value for name, value in config.items() if (name, value) not in run.config.items()}
            run.config.update(changed, allow_val_change=True)
        else:
            options = {"name": self._info.name, "allow_val_change": True, **self._options}
            run_id = None if is_trial else self._info.id
            run = self._wandb.init(**options, id=run_id, resume="allow", reinit="create_new", config=config)
        self._run = run
        if is_trial or run.settings.mode == "shared":
            self._step_key = f"_nnxfit_{self._info.id}"
        if is_trial and not self._is_borrowed and (last := self._last_offline(_OWN_STEP)) >= 0:
            run.log({}, step=last + 1, commit=False)  # or the rows of an earlier fit would have the same numbers

    def _last_offline(self, key: str) -> int:
        """With no server to ask, each attempt starts a file of its own, and knows nothing of the earlier ones."""
        if not self._run.offline or self._run.disabled:
            return -1
        return last_offline_step(Path(self._run.dir).parents[1], self._run.id, key)

    def _log(self, values: dict[str, object], step: int) -> None:
        if self._step_key == _OWN_STEP:
            self._run.log(values, step=step, commit=True)
            return
        for name in values:
            if name not in self._drawn_over_step and "*" not in name:  # W&B would read such a name as a pattern
                self._run.define_metric(name, step_metric="step")
                self._drawn_over_step.add(name)
        self._run.log(values | {"step": step, self._step_key: step})

    def _wrapped(self, item: Media, name: str, step: int) -> object:
        if isinstance(item, Histogram):
            return self._wandb.Histogram(np_histogram=(item.counts, item.edges))
        if isinstance(item, str):
            media = self._wandb.Html(f"<pre>{html.escape(item)}</pre>")
        else:
            media = self._wandb.Image(Image.fromarray(item))
        # W&B would put the name into the file's path as it is. It adds a hash of the content, so files cannot clash.
        if not self._run.disabled:
            media.bind_to_run(self._run, re.sub(r"[^A-Za-z0-9-]", "_", name)[:100], step)
        return media


def _accepted(name: str, taken: set[str]) -> str:
    """W&B overwrites or hides the names that start with an underscore."""
    return f"'{name}" if name.startswith("_") else name
