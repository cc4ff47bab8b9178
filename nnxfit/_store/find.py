"""From a path that a user gives to one checkpoint."""

import re
import warnings
from contextlib import suppress
from pathlib import Path

from nnxfit._base import files, text
from nnxfit._base.files import DamagedError
from nnxfit._compat import orbax_files
from nnxfit._store import reader, runs
from nnxfit._store.runs import KINDS, MANIFEST, BestModel, is_checkpoint

_ORBAX_STEP = re.compile(r"(?P<prefix>.*_)?(?P<step>\d+)")


def find(path: Path, which: str | int) -> Path | None:
    """The checkpoint at `path`, in the run at `path`, or in the newest run or highest orbax step below it."""
    if not files.is_dir(path):
        return None
    if is_checkpoint(path) or runs.holds_a_tree(path):
        return path
    if files.is_file(path / runs.RECORD) or runs.checkpoints(path, *KINDS):
        return _in_run(path, which)
    if _is_saved(path):
        return path
    for run in runs.newest_first(path):
        if found := _in_run(run, which):
            return found
    steps = _orbax_steps(path)
    step = which if isinstance(which, int) else max(steps, default=-1)
    return find(steps[step], "last") if step in steps else None


def passed_over(path: Path) -> list[Path]:
    """Checkpoints and runs one or two levels below `path`, where `find` does not look."""
    own = set(runs.newest_first(path))
    below = [p for p in (*_visible(path), *(q for p in _visible(path) for q in _visible(p))) if not own & {p, p.parent}]
    found = (p for p in below if _is_saved(p) or files.is_file(p / runs.RECORD))
    return [p for p in found if ".orbax-checkpoint-tmp" not in str(p.relative_to(path))]  # those are unfinished


def _visible(folder: Path) -> list[Path]:
    with suppress(PermissionError):
        return [folder / name for name in files.names_in(folder) if not name.startswith(".")]
    return []


def _is_saved(folder: Path) -> bool:
    return any(files.is_file(folder / name) for name in (MANIFEST, *orbax_files.SIGNS))


def _orbax_steps(root: Path) -> dict[int, Path]:
    named = [match for match in map(_ORBAX_STEP.fullmatch, files.names_in(root)) if match]
    steps = [m for m in named if not m["prefix"] and files.is_dir(root / m[0])]
    steps = steps or [m for m in named if _is_saved(root / m[0])]
    if len({match["prefix"] for match in steps}) > 1:
        raise ValueError(f"{root} holds steps with different prefixes: {text.some(m[0] for m in steps)}. Pass one.")
    return {int(match["step"]): root / match[0] for match in steps}


def _in_run(run: Path, which: str | int) -> Path | None:
    """The run's own checkpoints come first. A folder without any may hold the user's saves under such names."""
    kinds = ("best",) if which == "best" else KINDS
    if which == "best" and (models := reader.best_models(run)):
        _warn_of_missing_best(run, models[0])
        return models[0].path
    named = [*runs.own_checkpoints(run, *kinds), *runs.checkpoints(run, *kinds)]
    return next((path for path in named if which in ("best", "last", runs.step_of(path))), None)


def _warn_of_missing_best(run: Path, found: BestModel) -> None:
    with suppress(FileNotFoundError, DamagedError):
        recorded = (stored := runs.Record.read(run).best) and BestModel.from_stored(stored, run)
        if recorded and recorded.step != found.step and runs.ranked([found, recorded])[0] is recorded:
            warnings.warn(
                f"The best model of {text.short_path(run)}, from step {recorded.step:,}, is no longer there. The best "
                f"that is left is from step {found.step:,}.",
                stacklevel=5,
            )
