"""Doing each run of a sweep exactly once."""

import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from nnxfit._base import checks, cluster, files, text
from nnxfit._base.files import VERSION, DamagedError, PathLike, as_path, require_version
from nnxfit._base.period import Period, stored_name
from nnxfit._base.task import Kind, Task, as_task
from nnxfit._run.best import Best
from nnxfit._run.fit import fit
from nnxfit._run.run import Run, load_run
from nnxfit._store import locks, runs
from nnxfit._sweep.settings import Setting, differences, expand
from nnxfit._sweep.table import Sweep, describe, outcome
from nnxfit._types import Data
from nnxfit.data._examples import is_whole_set

Build = Callable[[Setting], object]

_ENDED = (*runs.ENDED, "diverged")
_SET_BY_THE_SWEEP = ("model", "log_name", "hparams", "seed", "resume")
_MUST_STAY = ("num_epochs", "until", "batch_size", "eval_freq", "best", "task")
_SECONDS_BETWEEN_LOOKS = 1.0


def sweep(
    build: Build,
    settings: Mapping[str, Any] | Iterable[Mapping[str, Any]],
    train_ds: Data = None,
    test_ds: Data = None,
    *,
    seeds: Iterable[int] | None = None,
    name: str = "sweep",
    ckpt_dir: PathLike = "checkpoints",
    log_dir: PathLike | None = "logs",
    wait: bool = True,
    progress: bool = True,
    task: Task | Kind | None = None,
    **fit_arguments: Any,
) -> Sweep:
    """Trains a model for each setting and seed, and ranks the settings.

    Each run is an ordinary call of `fit`. If you call the sweep again, it skips the runs that have ended and resumes
    any that was interrupted. Processes that make the same call on a shared disk or bucket divide the runs between them.

    Args:
        build: `build(hparams)` returns `(model, optimizer)`, or a dict of arguments for `fit` that includes
            "model". `hparams` is one setting, with its "seed".
        settings: a grid, such as `{"lr": [1e-3, 1e-2]}`, or a list of dicts.
        train_ds: the training set of every run, unless `build` returns one.
        test_ds: the test set of every run, unless `build` returns one.
        seeds: each setting runs once with each seed. None means the setting's own "seed", or else 0.
        name: the runs are saved under `<ckpt_dir>/<name>` and `<log_dir>/<name>`.
        ckpt_dir: the root of the checkpoint folders, as a path or a URL.
        log_dir: the root of the log folders, as a path or a URL. None writes no logs.
        wait: whether to wait for the runs that other processes are training, so that the results are complete.
        progress: whether to print a line for each run.
        task: as for `fit`.
        **fit_arguments: passed to every call of `fit`.

    Returns:
        The results, which print as a table. They have `rows` (the settings, best first), `runs`, `metric`, `best` and
        `plot()`.

    >>> from nnxfit import sweep
    >>> def build(hparams):
    ...     return nnx.Linear(2, 2, rngs=nnx.Rngs(hparams["seed"])), optax.sgd(hparams["lr"])
    >>> results = sweep(build, {"lr": [0.0, 0.5]}, (np.eye(2), np.arange(2)), num_epochs=2, progress=False)
    >>> results.metric, results.rows[0]["hparams"]
    ('train/loss', {'lr': 0.5})
    """
    checks.function("build", build, "build(hparams) that returns (model, optimizer)")
    if cluster.several():
        raise ValueError("A sweep's processes work independently. Start them without jax.distributed.initialize().")
    if taken := [key for key in _SET_BY_THE_SWEEP if key in fit_arguments]:
        raise TypeError(f"sweep sets {', '.join(taken)} for each run. Use name=, seeds= and the settings instead.")
    planned = expand(settings, seeds)
    root = as_path("ckpt_dir", ckpt_dir) / runs.check_name("name", name)
    if files.in_bucket(root):
        files.check_url("name", name)
    shared = {"train_ds": train_ds, "test_ds": test_ds, "ckpt_dir": root, "progress": False, **fit_arguments}
    shared |= {"task": as_task(task)} if task else {}
    shared["log_dir"] = None if log_dir is None else as_path("log_dir", log_dir) / name
    _require_same_arguments(root, shared | {"build": build})

    labels = dict(zip(planned, map(describe, differences(planned.values())), strict=True))
    ended: dict[str, Run] = {}
    listed = {runs.log_name_of(folder.name): folder for folder in reversed(runs.newest_first(root))}
    while True:
        for log_name in [each for each in planned if each not in ended]:
            if reused := _ended(listed.get(log_name)):
                ended[log_name] = reused
            elif claim := locks.try_lock(root / f".{log_name}.lock"):
                try:
                    # Another process may have started this run since the root was listed.
                    folder = next(iter(runs.newest_first(root, log_name)), None)
                    reused = _ended(folder, warn=True)
                    ended[log_name] = reused or _train(build, planned[log_name], log_name, shared, folder)
                finally:
                    claim.release()
            else:
                continue
            if progress:
                result = outcome(ended[log_name]) + (" (done earlier)" if reused else "")
                print(text.printable(f"[{len(ended)}/{len(planned)}] {labels[log_name]}: {result}"), flush=True)
        if len(ended) == len(planned) or not wait:
            return Sweep([(hparams, ended.get(log_name)) for log_name, hparams in planned.items()])
        time.sleep(_SECONDS_BETWEEN_LOOKS)


def fit_arguments_from(built: object) -> dict[str, Any]:
    if isinstance(built, tuple) and len(built) == 2:
        return {"model": built[0], "optimizer": built[1]}
    if isinstance(built, dict) and "model" in built:
        return built
    raise TypeError(
        f"build must return (model, optimizer), or a dict of fit's arguments with 'model', got {checks.brief(built)}."
    )


def _train(build: Build, hparams: Setting, log_name: str, shared: dict[str, Any], earlier: Path | None) -> Run:
    resume = bool(earlier and runs.own_checkpoints(earlier, *runs.POINTS))
    arguments = shared | fit_arguments_from(build(dict(hparams)))
    arguments.update(log_name=log_name, hparams=hparams, seed=hparams["seed"], resume=resume)
    with suppress(FloatingPointError):  # the run's record says that it diverged
        fit(**arguments)
    run = load_run(runs.newest_first(shared["ckpt_dir"], log_name)[0])
    if run.status not in _ENDED:
        raise RuntimeError(f"The run {log_name} was cut short. Call the sweep again to go on.")
    return run


def _ended(folder: Path | None, *, warn: bool = False) -> Run | None:
    """The run in `folder`, if it has ended and can be read."""
    try:
        if folder and files.is_file(folder / runs.RECORD) and (run := load_run(folder)).status in _ENDED:
            return run
    except DamagedError as error:
        if warn:
            warnings.warn(f"{error} The sweep does this run again, from a resume point if it has one.", stacklevel=3)
    return None


def _require_same_arguments(root: Path, fit_arguments: dict[str, Any]) -> None:
    """Keeps the runs of another job from passing as done, as far as names and shapes can tell."""
    ours = {key: _stored(fit_arguments[key]) for key in _MUST_STAY if key in fit_arguments}
    for key in ("build", "loss_fn", "eval_step", "augment"):
        if (function := fit_arguments.get(key)) is not None:
            ours[key] = getattr(function, "__name__", type(function).__name__)
    for key in ("train_ds", "test_ds"):
        if is_whole_set(data := fit_arguments[key]):
            fields = data.values() if isinstance(data, Mapping) else data if isinstance(data, tuple) else [data]
            ours[key] = str([tuple(field.shape) for field in fields if hasattr(field, "shape")])
    files.require_writable(root, "A sweep keeps its locks there, so pass a ckpt_dir that is a writable folder.")
    path = root / "sweep.json"
    if not files.is_file(path) or not runs.newest_first(root):
        files.write_atomically(path, files.format_json({"format": VERSION, "arguments": ours}, path.name))
    content = files.read_json(path)
    require_version(content, path)
    if content.get("arguments") != ours:
        raise ValueError(
            f"The sweep in {text.short_path(root)} was run with {content.get('arguments')}, and this call has {ours}. "
            "Pass another name=, or make these arguments settings."
        )


def _stored(argument: object) -> str:
    """How `sweep.json` names an argument. A later call compares this text, so it must never change."""
    if isinstance(argument, Task):
        return f"Task{(argument.kind, argument.outputs, argument.labels, argument.ignore, argument.shift)!r}"
    if isinstance(argument, Best):
        return f"Best(metric={argument.metric!r}, mode={argument.mode!r}, keep={argument.keep})"
    return stored_name(argument) if isinstance(argument, Period) else repr(argument)
