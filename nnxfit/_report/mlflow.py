"""A run in MLflow."""

import json
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any
from urllib.parse import urlparse

from PIL import Image

from nnxfit._base import checks
from nnxfit._base.files import PathLike
from nnxfit._base.text import printable
from nnxfit._compat.trackers import drop_mlflow_exit_hook, mlflow_default_experiment
from nnxfit._report.hparams import flat
from nnxfit._report.loggers import Status
from nnxfit._report.series import Histogram, Names, Point
from nnxfit._report.tracker import RunInfo

_STATUSES = {"finished": "FINISHED", "stopped": "FINISHED", "pruned": "KILLED", "interrupted": "KILLED"}
_MAX_NAME_BYTES = 240
_MAX_TEXT = 6000
_PARAMS_AT_ONCE = 20  # a request may have 1 MB
_METRICS_AT_ONCE = 1000


@dataclass(frozen=True)
class MLflow:
    """Sends a run's hparams, curves, media and final status to MLflow. Needs the extra `mlflow`.

    A resumed run continues the same MLflow run. Inside `mlflow.start_run()`, it becomes a child of that run.

    Attributes:
        experiment: the experiment's name. It is created if it does not exist. None means MLflow's current experiment.
        tracking_uri: a server's URL or a store, such as "sqlite:///mlflow.db". None means MLflow's current setting.
        name: the run's name. None means the name of the run's folders.
        tags: tags for the run.

    >>> import os, mlflow
    >>> from nnxfit import fit, loggers
    >>> model, data = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), (np.eye(2), np.arange(2))
    >>> store = f"sqlite:///{os.path.abspath('mlflow.db')}"
    >>> tracker = loggers.MLflow("demo", tracking_uri=store)
    >>> run = fit(model, data, num_epochs=1, hparams={"width": 2}, loggers=[tracker], progress=False)
    >>> client = mlflow.MlflowClient(store)
    >>> client.search_runs(client.get_experiment_by_name("demo").experiment_id)[0].data.params
    {'width': '2'}
    """

    experiment: str | None = None
    _: KW_ONLY
    tracking_uri: PathLike | None = None
    name: str | None = None
    tags: Mapping[str, object] | None = None

    def __post_init__(self) -> None:
        checks.import_extra("mlflow", extra="mlflow")
        kinds = {"experiment": str, "tracking_uri": str | os.PathLike, "name": str, "tags": Mapping}
        for argument, kind in kinds.items():
            if (value := getattr(self, argument)) is not None and not isinstance(value, kind):  # type: ignore[arg-type]
                raise TypeError(
                    f"{argument} must be a {'dict' if kind is Mapping else 'string'}, got {checks.brief(value)}."
                )
        if re.match(r"(https?|sqlite|file)://", self.experiment or ""):
            raise ValueError(f"The first argument names the experiment. Pass tracking_uri={self.experiment!r}.")


class MLflowRun:
    """It has a client of its own, and leaves MLflow's active run alone."""

    def __init__(self, settings: MLflow, info: RunInfo) -> None:
        self._mlflow = checks.import_extra("mlflow", extra="mlflow")
        self._settings = settings
        self._info = info
        self._current_uri = self._mlflow.get_tracking_uri()
        self._uri = os.fspath(settings.tracking_uri or self._current_uri)
        self._active_run = self._mlflow.active_run()  # each thread has its own
        self._accepted = partial(_accepted, as_files=urlparse(self._uri).scheme in ("", "file"))
        self._metrics = Names(self._accepted, ["epoch"])
        self._artifacts = Names(partial(_accepted, as_files=True))
        self._id = ""
        self._last_steps: dict[str, int] = {}

    def connect(self) -> None:
        self._client = client = self._mlflow.MlflowClient(self._uri)
        self._id = self._id or self._find_or_create_run()
        data = client.get_run(self._id).data
        self._last_steps = {metric.key: metric.step for metric in data.to_proto().metrics}
        client.update_run(self._id, "RUNNING")
        client.set_tag(self._id, "nnxfit.status", "running")
        hparams = Names(self._accepted).rename(flat(self._info.hparams))
        new = {name: value for name, value in hparams.items() if name not in data.params}
        params = [self._mlflow.entities.Param(key=name, value=_text(value)) for name, value in new.items()]
        for start in range(0, len(params), _PARAMS_AT_ONCE):
            client.log_batch(self._id, params=params[start : start + _PARAMS_AT_ONCE], synchronous=True)

    def send(self, points: Sequence[Point]) -> None:
        metrics, last_row = [], self._last_steps.get("epoch", -1)
        for point in points:
            timestamp = int(point.time * 1000)
            epoch = {} if point.epoch is None else {"epoch": point.epoch}
            for name, value in (self._metrics.rename(point.scalars) | epoch).items():
                if point.step > self._last_steps.get(name, -1):
                    self._last_steps[name] = point.step
                    metrics.append(self._mlflow.entities.Metric(name, value, timestamp=timestamp, step=point.step))
        for start in range(0, len(metrics), _METRICS_AT_ONCE):
            self._client.log_batch(self._id, metrics[start : start + _METRICS_AT_ONCE], synchronous=True)
        for point in points:
            if point.step >= last_row:
                self._send_media(point)

    def end(self, status: Status) -> None:
        self._client.set_tag(self._id, "nnxfit.status", status.status)
        if status.best and status.best.path:
            self._client.set_tag(self._id, "nnxfit.best", printable(status.best.path))
        self._client.set_terminated(self._id, _STATUSES.get(status.status, "FAILED"))

    def drop_exit_hook(self) -> None:
        drop_mlflow_exit_hook()

    def _send_media(self, point: Point) -> None:
        """As files named for the step, so that a step which is done again replaces its own."""
        histograms = {name: item for name, item in point.media.items() if isinstance(item, Histogram)}
        step = f"step-{point.step:08d}"
        if histograms:
            lists = {name: {k: v.tolist() for k, v in item._asdict().items()} for name, item in histograms.items()}
            self._client.log_text(self._id, json.dumps(lists), f"histograms/{step}.json")
        others = {name: item for name, item in point.media.items() if not isinstance(item, Histogram)}
        for name, item in self._artifacts.rename(others).items():
            if isinstance(item, str):
                self._client.log_text(self._id, item, f"text/{name}/{step}.txt")
            else:
                self._client.log_image(self._id, Image.fromarray(item), f"images/{name}/{step}.png")

    def _find_or_create_run(self) -> str:
        parent = self._parent()
        if parent and self._settings.experiment is None:
            experiment = parent.experiment_id
        else:
            experiment = self._experiment_id(self._settings.experiment or self._current_experiment())
        if found := self._client.search_runs([experiment], f"tags.`nnxfit.id` = '{self._info.id}'", max_results=1):
            return found[0].info.run_id
        tags = self._tags(parent and parent.run_id)
        name = self._settings.name or tags.get("mlflow.runName") or self._info.name
        return self._client.create_run(experiment, tags=tags | {"mlflow.runName": name}, run_name=name).info.run_id

    def _parent(self) -> Any:
        """What this store knows of the user's active run. None if there is none, or if it lies in another store."""
        try:
            return self._active_run and self._client.get_run(self._active_run.info.run_id).info
        except self._mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None

    def _current_experiment(self) -> str:
        """Its name, since an id means something only in MLflow's current store, which may not be this one."""
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME")
        number = os.environ.get("MLFLOW_EXPERIMENT_ID")  # mlflow.set_experiment sets it
        if not number and not name:
            number = mlflow_default_experiment()
        if number:
            is_another_store = self._uri != self._current_uri
            with suppress(Exception) if is_another_store else nullcontext():  # its faults must not cost this one a run
                return self._mlflow.MlflowClient(self._current_uri).get_experiment(number).name
        return name or self._mlflow.entities.Experiment.DEFAULT_EXPERIMENT_NAME

    def _experiment_id(self, name: str) -> str:
        if self._client.get_experiment_by_name(name) is None:
            try:
                return self._client.create_experiment(name)
            except self._mlflow.MlflowException:
                if self._client.get_experiment_by_name(name) is None:  # or else another process was quicker
                    raise
        return self._client.get_experiment_by_name(name).experiment_id

    def _tags(self, parent_id: str | None) -> dict[str, str]:
        launch = self._info.launch
        ours = {
            "nnxfit.id": self._info.id,
            "mlflow.source.name": printable(shlex.join(launch.get("command", ()))),
            "mlflow.source.git.commit": launch.get("commit"),
            "mlflow.parentRunId": parent_id,
        }
        given = Names(self._accepted).rename({str(k): v for k, v in (self._settings.tags or {}).items()})
        return {name: _text(value) for name, value in (given | {k: v for k, v in ours.items() if v}).items()}


def _text(value: object) -> str:
    text = str(value)
    return text if len(text) <= _MAX_TEXT else text[: _MAX_TEXT - 3] + "..."


def _accepted(name: str, taken: set[str], *, as_files: bool) -> str:
    name = re.sub(r"[^\w.\- /]", "_", name).encode()[:_MAX_NAME_BYTES].decode(errors="ignore")
    name = "/".join(re.sub(r"^\.\.|[. ]$", "_", part) or "_" for part in name.split("/"))
    # In a store of files, "a" cannot be both a metric and the folder of "a/b".
    if as_files and any(name.startswith(f"{other}/") for other in taken):
        name = name.replace("/", ".")
    while as_files and any(other.startswith(f"{name}/") for other in taken):
        name += "_"
    return name
