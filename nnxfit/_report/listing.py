"""Many runs as a table and a picture. Nothing here imports JAX."""

import json
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from nnxfit._base import files, text
from nnxfit._base.files import DamagedError, PathLike, Row
from nnxfit._report.figures import draw_runs
from nnxfit._report.hparams import flat
from nnxfit._store import runs
from nnxfit._store.reader import StoredRun, read_run, size_of
from nnxfit._store.runs import KINDS
from nnxfit._types import Json

if TYPE_CHECKING:
    from matplotlib.figure import Figure

HPARAM = "hparams."
COLUMNS = (
    "name",
    "status",
    "metric",
    "mode",
    "best",
    "best_step",
    "steps",
    "epoch",
    "seconds",
    "bytes",
    "started",
    "commit",
    "path",
)

_LEVELS = 3  # a project's folder, its root of checkpoints, and a sweep's
_MAX_CELL = 24
_MAX_HPARAMS_SHOWN = 8
# A file that was changed by hand can hold any type anywhere.
_UNREADABLE = (OSError, ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError)


def list_runs(root: PathLike = "checkpoints") -> "RunList":
    """Reads the runs in a folder, those of sweeps included, without loading JAX or any checkpoint.

    Args:
        root: a `ckpt_dir` or a `log_dir`, as a path or a URL.

    Returns:
        The runs, oldest first. They print as a table, `rows` has a flat dict for each, and `plot` draws them.

    >>> from nnxfit import fit, list_runs
    >>> model, data = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), (np.eye(2), np.arange(2))
    >>> run = fit(model, data, num_epochs=1, progress=False)
    >>> [row["status"] for row in list_runs("checkpoints").rows]
    ['finished']
    """
    top = files.as_path("root", root)
    if not files.is_dir(top):
        raise FileNotFoundError(f"There is no folder {text.short_path(top)}. Pass the ckpt_dir or log_dir of the runs.")
    found: dict[tuple[int, str], Row] = {}  # a run's checkpoints and its logs count as one
    problems = []
    for folder, name in [(top, top.name)] if files.is_file(top / runs.RECORD) else _candidates(top, "", _LEVELS):
        try:
            run = read_run(folder, leaves_the_disk=False)
            if (key := (run.record.created, folder.name)) not in found:
                found[key] = summarise(run, name)
        except _UNREADABLE as error:
            if runs.log_name_of(folder.name):  # other tools write a run.json too
                problems.append(str(error) if str(folder) in str(error) else f"{folder}: {error!r}")
                known = {"name": name, "status": "unreadable", "bytes": size_of({folder}), "path": str(folder)}
                found[runs.created_at(folder), name] = dict.fromkeys(COLUMNS) | known
    if problems:
        warnings.warn(
            f"Could not read {text.counted(len(problems), 'run')}. {text.some(problems, 3, ' ')}", stacklevel=2
        )
    return RunList([found[key] for key in sorted(found)])


class RunList:
    """What `list_runs` returns. It prints as a table, with the hparams in which the runs differ.

    Attributes:
        rows: a flat dict for each run, with the keys that docs/runs.md lists.
    """

    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return as_table(self.rows)

    def plot(
        self, path: PathLike | None = None, *, metrics: str | Iterable[str] = (), names: str | Iterable[str] = ()
    ) -> "Figure":
        """Draws the runs together, with a panel for each metric, and returns the figure. Needs the extra `plot`.

        Args:
            path: a file to save the picture to.
            metrics: names in the history, such as "test/loss". By default, the first 12.
            names: the runs to draw. By default, all.
        """
        metrics, names = ([each] if isinstance(each, str) else list(each) for each in (metrics, names))
        readable = {row["name"]: row for row in self.rows if row["status"] != "unreadable"}
        if unknown := [name for name in names if name not in readable]:
            raise ValueError(f"No run is named {text.some(unknown)}. There are {text.some(readable)}.")
        rows, histories = [readable[name] for name in names or readable], {}
        varying = {key.removeprefix(HPARAM): _cells(rows, key) for key in _varying(rows)[:2]}
        for row in rows:
            folder = files.as_path("path", row["path"])
            settings = [f"{name}={cells[row['path']]}" for name, cells in varying.items() if row["path"] in cells]
            try:
                histories["  ".join([row["name"], *settings])] = read_run(folder).history()
            except DamagedError as error:
                warnings.warn(text.printable(f"{error} The plot leaves that run out."), stacklevel=2)
        return draw_runs(histories, metrics, path)


def summarise(run: StoredRun, name: str) -> Row:
    """A run's row."""
    record, best = run.record, run.record.best or {}
    row = {
        "name": name,
        "status": record.status,
        "metric": best.get("metric"),
        "mode": best.get("mode"),
        "best": best.get("value"),
        "best_step": best.get("step"),
        "steps": record.done.get("steps", 0),
        "epoch": record.epoch,
        "seconds": record.done.get("seconds", 0.0),
        "bytes": run.size(),
        "started": datetime.fromtimestamp(record.created // 10**9).isoformat(" "),
        "commit": record.launches[-1].get("commit") if record.launches else None,
        "path": str(run.folder),
    }
    hparams = flat(run.hparams() or {})
    return row | {HPARAM + key: json.dumps(v) if isinstance(v, list | dict) else v for key, v in hparams.items()}


def as_table(rows: list[Row], also: Iterable[str] = ()) -> str:
    """`also` names hparams that are shown in any case."""
    if not rows:
        return "No runs."
    varying, metrics = _varying(rows), {row["metric"] for row in rows} - {None}
    shown = list(dict.fromkeys([*also, *varying[:_MAX_HPARAMS_SHOWN]]))
    scores = ["metric", "best"] if len(metrics) > 1 else list(metrics)
    columns = [_cells(rows, key) for key in shown]
    lines = [
        [
            row["name"],
            row["status"],
            *[row["metric"] or "", _shown(text.number, row["best"])][2 - len(scores) :],
            _shown("{:,}".format, row["steps"]),
            _shown(text.duration, row["seconds"]),
            text.size(row["bytes"]),
            *(cells.get(row["path"], "") for cells in columns),
        ]
        for row in rows
    ]
    header = ["name", "status", *scores, "steps", "time", "size", *(key.removeprefix(HPARAM) for key in shown)]
    hidden = [key.removeprefix(HPARAM) for key in varying if key not in shown]
    return text.table(header, lines) + (f"\nThe runs also differ in {text.some(hidden)}." if hidden else "")


def _candidates(root: Path, prefix: str, levels: int) -> Iterator[tuple[Path, str]]:
    """Folders that may be runs, each with its name below the top."""
    for name in files.names_in(root):
        folder = root / name
        with suppress(PermissionError):
            if files.is_file(folder / runs.RECORD) or (runs.log_name_of(name) and runs.checkpoints(folder, *KINDS)):
                yield folder, prefix + name
            elif levels > 1 and not name.startswith("."):
                yield from _candidates(folder, f"{prefix}{name}/", levels - 1)


def _varying(rows: list[Row]) -> list[str]:
    rows = [row for row in rows if row["status"] != "unreadable"]
    keys = dict.fromkeys(key for row in rows for key in row if key.startswith(HPARAM))
    return [key for key in keys if len(rows) == 1 or any(row.get(key, ...) != rows[0].get(key, ...) for row in rows)]


def _shown(form: Callable[[float], str], value: float | None) -> str:
    return "" if value is None else form(value)


def _cells(rows: list[Row], key: str) -> dict[str, str]:
    """An hparam's text, by the path of each run that has it. It is shortened unless that would hide a difference."""

    def short(value: Json) -> str:
        cell = f"{value:.4g}" if isinstance(value, float) else str(value)
        return cell if len(cell) <= _MAX_CELL else f"{cell[: _MAX_CELL // 2 - 3]}...{cell[-_MAX_CELL // 2 :]}"

    values = {row["path"]: row[key] for row in rows if key in row}
    form = short if len(set(map(short, values.values()))) >= len(set(values.values())) else str
    return {path: form(value) for path, value in values.items()}
