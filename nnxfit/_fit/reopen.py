"""A run, read back from its folder."""

from nnxfit._base import files
from nnxfit._base.files import PathLike, local_path
from nnxfit._checkpoint import format, runs
from nnxfit._checkpoint.find import find
from nnxfit._loop.period import Progress
from nnxfit._loop.run import BestModel, Run


def load_run(path: PathLike) -> Run:
    """A run's history, best score and status. Its `model` and `optimizer` are None.

    Args:
        path: a run's folder under `log_dir` or `ckpt_dir`, or one of those roots for its newest run.
    """
    given = local_path("path", path)
    folder = next((p for p in (given, *runs.newest_first(given)) if (p / runs.RECORD).is_file()), None)
    if folder is None:
        raise FileNotFoundError(f"No run at {given}: expected a folder with {runs.RECORD}, or a root of such folders.")
    record, run = runs.Record.read(folder), Run()
    run.status, run._done, run.epoch = record.status, Progress(**record.done), record.epoch
    run.ckpt_dir, run.log_dir = (
        None if name is None else local_path("path", folder / name) for name in (record.ckpt_dir, record.log_dir)
    )
    points = runs.checkpoints(run.ckpt_dir, "resume", "step") if run.ckpt_dir and run.ckpt_dir.is_dir() else []
    places = [place / format.HISTORY for place in (run.log_dir, folder, run.ckpt_dir, *points) if place]
    run._set_history(next((files.read_rows(place) for place in places if place.is_file()), []))

    best = record.best
    kept = find(run.ckpt_dir, "best") if run.ckpt_dir else None
    if record.status == "running":  # still going, or killed: the record is from its start
        best = format.Checkpoint(kept).about if kept else None
        for row in run.history[-1:]:
            run._done, run.epoch = Progress(steps=row["step"]), row["epoch"]
    if best:
        run._best = BestModel(best["metric"], best["value"], best["step"], best["epoch"], kept, best["mode"])
    return run
