"""From a path that a user gives to one checkpoint."""

import os
import re
from pathlib import Path

from nnxfit._base import text
from nnxfit._base.files import DamagedError
from nnxfit._checkpoint import format, runs
from nnxfit._compat import orbax_files

_ORBAX_STEP = re.compile(r"(?P<prefix>.*_)?(?P<step>\d+)")


def find(path: Path, which: str | int) -> Path | None:
    """The checkpoint at `path`, in the run at `path`, or in the newest run or highest orbax step below it."""
    if not path.is_dir():
        return None
    if format.is_checkpoint(path):
        return path
    if (path / runs.RECORD).is_file() or runs.checkpoints(path, *format.KINDS):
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
    below = [p for p in (*path.glob("[!.]*"), *path.glob("[!.]*/[!.]*")) if not own & {p, p.parent}]
    found = (p for p in below if _is_saved(p) or os.path.isfile(p / runs.RECORD))
    return [p for p in found if ".orbax-checkpoint-tmp" not in str(p.relative_to(path))]  # those are unfinished


def _is_saved(folder: Path) -> bool:
    return any(os.path.isfile(folder / name) for name in (format.MANIFEST, *orbax_files.SIGNS))


def _orbax_steps(root: Path) -> dict[int, Path]:
    named = [match for match in map(_ORBAX_STEP.fullmatch, sorted(os.listdir(root))) if match]
    steps = [m for m in named if not m["prefix"] and (root / m[0]).is_dir()]
    steps = steps or [m for m in named if _is_saved(root / m[0])]
    if len({match["prefix"] for match in steps}) > 1:
        raise ValueError(f"{root} holds steps with different prefixes: {text.some(m[0] for m in steps)}. Pass one.")
    return {int(match["step"]): root / match[0] for match in steps}


def _in_run(run: Path, which: str | int) -> Path | None:
    if which == "best":
        return max(runs.checkpoints(run, "best"), key=_merit, default=None)
    return next((p for p in runs.checkpoints(run, *format.KINDS) if which in ("last", runs.step_of(p))), None)


def _merit(folder: Path) -> tuple[float, int]:
    """Of equal scores the earliest wins. Of models kept without a score, the latest."""
    checkpoint = format.SavedCheckpoint(folder)
    value, mode = checkpoint.about.get("value"), checkpoint.about.get("mode")
    if value is None:
        return 0, checkpoint.step
    if not isinstance(value, int | float):
        raise DamagedError(f"Checkpoint {folder} is damaged: its score is not a number.")
    return value if mode == "max" else -value, -checkpoint.step
