"""A run, read back from its folder."""

from nnxfit._base import files
from nnxfit._base.files import PathLike
from nnxfit._base.period import Progress
from nnxfit._run.run import Run, view_of
from nnxfit._run.state import BestModel, RunState
from nnxfit._store import runs
from nnxfit._store.find import find
from nnxfit._store.format import SavedCheckpoint


def load_run(path: PathLike) -> Run:
    """Reads a run's history, hparams, best score and status back from its folder.

    Args:
        path: a run's folder under `log_dir` or `ckpt_dir`, or a checkpoint or file in that folder, such as
            `run.best.path`. For `log_dir` or `ckpt_dir` itself, the newest run is read.

    Returns:
        A `Run` whose `model` and `optimizer` are None.

    >>> from nnxfit import fit, load_run
    >>> model, data = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), (np.eye(2), np.arange(2))
    >>> run = fit(model, data, num_epochs=2, hparams={"width": 2}, progress=False)
    >>> load_run("checkpoints").hparams, load_run("checkpoints").history == run.history
    ({'width': 2}, True)
    """
    folder = runs.find_run(files.as_path("path", path))
    record = runs.Record.read(folder)
    ckpt_dir, log_dir = (runs.follow(link, folder) for link in (record.ckpt_dir, record.log_dir))
    history, done, epoch, best = runs.find_history(folder, record), Progress(**record.done), record.epoch, record.best
    kept = find(ckpt_dir, "best") if ckpt_dir else None
    if record.status == "running":  # still going, or killed: the record dates from the run's start
        best = SavedCheckpoint(kept).about if kept else None
        for row in history[-1:]:
            done, epoch = Progress(steps=row["step"]), row["epoch"]
    best_model = (
        BestModel(best["metric"], best["value"], best["step"], best["epoch"], kept, best["mode"]) if best else None
    )
    hparams = runs.find_hparams(record, log_dir) or {}
    return view_of(RunState(None, None, done, epoch, record.status, history, best_model, ckpt_dir, log_dir, hparams))
