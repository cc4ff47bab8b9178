"""From a path that a user gives to one checkpoint."""

from pathlib import Path

from nnxfit._base.files import DamagedError
from nnxfit._checkpoint import format, runs, storage

_KINDS = ("step", "resume", "best")


def find(path: Path, which: str | int) -> Path | None:
    """The checkpoint at `path`, in the run at `path`, or in the newest run below it that has one."""
    if not path.is_dir():
        return None
    if format.is_checkpoint(path):
        return path
    if (path / runs.RECORD).is_file() or runs.checkpoints(path, *_KINDS):
        return _in_run(path, which)
    if storage.is_orbax(path / "default"):  # one step of an orbax CheckpointManager
        return path / "default"
    for run in runs.newest_first(path):
        if found := _in_run(run, which):
            return found
    numbered = {int(p.name): p for p in path.iterdir() if p.name.isdecimal() and p.is_dir()}
    step = which if isinstance(which, int) else max(numbered, default=-1)
    return find(numbered[step], "last") if step in numbered else None


def _in_run(run: Path, which: str | int) -> Path | None:
    if which == "best":
        return max(runs.checkpoints(run, "best"), key=_merit, default=None)
    return next((p for p in runs.checkpoints(run, *_KINDS) if which in ("last", runs.step_of(p))), None)


def _merit(folder: Path) -> tuple[float, int]:
    """Of equal scores the earliest wins. Of models kept without a score, the latest."""
    checkpoint = format.Checkpoint(folder)
    value, mode = checkpoint.about.get("value"), checkpoint.about.get("mode")
    if value is None:
        return 0, checkpoint.step
    if not isinstance(value, int | float):
        raise DamagedError(f"Checkpoint {folder} is damaged: its score is not a number.")
    return value if mode == "max" else -value, -checkpoint.step
