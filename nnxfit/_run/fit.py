"""`fit`, the entry point of every training run."""

from collections.abc import Callable, Iterable
from typing import Literal

import optax
from flax import nnx
from jax.sharding import Mesh

from nnxfit._base import checks
from nnxfit._base.files import PathLike, as_path
from nnxfit._base.period import Period, as_period
from nnxfit._base.stopwatch import Stopwatch
from nnxfit._engine.layout import BatchAxis
from nnxfit._report.hparams import plain
from nnxfit._report.user import AnyLogger, checked_loggers
from nnxfit._run import settings as checked
from nnxfit._run.best import Best
from nnxfit._run.evaluate import Evaluate
from nnxfit._run.plan import make_plan
from nnxfit._run.run import Run
from nnxfit._run.settings import Settings
from nnxfit._run.signals import Signals
from nnxfit._run.training import train
from nnxfit._steps.gradient import TrainStep
from nnxfit._store.runs import check_name
from nnxfit._types import Data, Optimizers, PyTree


def fit(
    model: nnx.Module,
    train_ds: Data,
    test_ds: Data = None,
    optimizer: Optimizers | optax.GradientTransformation | None = None,
    loss_fn: Callable[..., PyTree] | None = None,
    num_epochs: int = 100,
    eval_step: Callable[..., PyTree] | None = None,
    eval_freq: int | Period = 1,
    log_name: str = "default",
    hparams: object = None,
    *,
    batch_size: int | None = None,
    train_step: TrainStep | None = None,
    until: Period | None = None,
    best: Best | None = None,
    callbacks: Iterable[checked.AnyCallback] = (),
    ckpt_dir: PathLike | None = "checkpoints",
    log_dir: PathLike | None = "logs",
    resume: bool = False,
    seed: int = 0,
    mesh: Mesh | None = None,
    batch_axis: BatchAxis = None,
    steps_per_call: int | None = None,
    progress: bool = True,
    engine: Literal["auto", "nnx.jit"] = "auto",
    loggers: Iterable[AnyLogger] = (),
    restore_best: bool = False,
) -> Run:
    """Trains the model in place, logs to TensorBoard, and keeps the best model for `load_ckpt`.

    Args:
        model: any NNX module. Its `__call__` may take `rngs`, a flag such as `train`, and several or named inputs.
            Afterwards it holds the last weights (see `restore_best`), and is back in the mode that it had before.
        train_ds: a tuple or dict of whole arrays, an iterable of batches, or a function that returns one.
        test_ds: evaluated every `eval_freq` and at the last step. Without it, the final model is kept.
        optimizer: an `nnx.Optimizer`, whose `wrt` decides what trains; an optax transformation; or None for
            NAdam on a warmup-cosine schedule. With `train_step`, also a tuple or dict of optimizers.
        loss_fn: `loss_fn(outputs, labels)` or `loss_fn(outputs, labels, epoch)` returns a loss or
            `(loss, metrics)`. None means cross-entropy.
        num_epochs: the number of passes over `train_ds`.
        eval_step: `eval_step(model, batch)` returns an accuracy or a dict of metrics. It may also be an
            `objective(model, batch, clock)`. None scores the loss, and accuracy where the labels are classes.
        eval_freq: how often `test_ds` is evaluated: a number of epochs, or a `Period`.
        log_name: the run's folders are named `<log_name>_<timestamp>`.
        hparams: a dict, dataclass or namespace, for TensorBoard, the loggers and `list_runs`.
        batch_size: the number of examples in a batch, over all devices. For arrays the default is 128. For other data,
            pass it only if the items are single examples and not batches.
        train_step: `train_step(model, optimizer, batch, clock)` updates the model in place and returns metrics.
            `gradient_step` makes one from an objective.
        until: the length of the run as a `Period`, in place of `num_epochs`.
        best: which models to keep. None means the highest accuracy if the labels are classes, and otherwise the lowest
            loss.
        callbacks: any of `Callback`, `Evaluate`, `Checkpoint`, `EarlyStop` and `Watch`.
        ckpt_dir: the root of the checkpoint folders, as a path or an `s3://` or `gs://` URL. None writes none.
        log_dir: the root of the log folders, as a path or a URL. None writes none.
        resume: whether to continue the newest run of this `log_name`, bit for bit, if there is one.
        seed: decides the order of the data, `clock.key` and the `rngs` that the model is called with.
        mesh: a mesh with any axes. None means the mesh of `jax.set_mesh`, or else the model's, or else all devices.
        batch_axis: the axis of the mesh that splits each batch, or a tuple of axes. None means the axes with names such
            as "data", "batch" and "fsdp", or else the first axis that the model is not sharded over.
        steps_per_call: the most steps in one call to the device. None picks it from the step's size.
        progress: whether to print anything.
        engine: "nnx.jit" runs one step in each call, under plain `nnx.jit`. "auto" uses the fast engine, except under
            `jax.disable_jit` or `jax.debug_nans`, or with a JAX that is newer than nnxfit knows.
        loggers: any of `nnxfit.loggers.WandB`, `nnxfit.loggers.MLflow`, and objects with a method `log(row)`. Each gets
            every row of the history once, even if the run is resumed. A logger that fails only gives a warning.
        restore_best: whether to leave the model with the weights of `run.best`, in place of the last ones.

    Returns:
        The `Run`, with its history, its best model and its folders.

    Raises:
        FloatingPointError: if the loss becomes NaN or infinite.

    >>> from nnxfit import fit
    >>> model, data = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), (np.eye(2), np.arange(2))
    >>> run = fit(model, data, data, optax.adam(0.1), num_epochs=20, progress=False)
    >>> run.status, run.best.metric, run.best.value
    ('finished', 'test/accuracy', 1.0)
    """
    watch, signals = Stopwatch(), Signals()
    checked.check_order(model, train_ds, test_ds, optimizer, loss_fn, eval_step, train_step)
    eval_freq, callbacks = as_period("eval_freq", eval_freq), checked.callbacks(callbacks)
    test = [] if test_ds is None else [Evaluate(test_ds, every=eval_freq, name="test")]
    settings = Settings(
        until=as_period("num_epochs", num_epochs) if until is None else checked.period("until", until),
        eval_freq=eval_freq,
        best=checked.best(best),
        callbacks=callbacks,
        evaluations=test + [each for each in callbacks if isinstance(each, Evaluate)],
        has_test_ds=test_ds is not None,
        log_name=check_name("log_name", log_name),
        hparams=plain(hparams),
        ckpt_root=None if ckpt_dir is None else as_path("ckpt_dir", ckpt_dir),
        log_root=None if log_dir is None else as_path("log_dir", log_dir),
        resume=resume,
        batch_size=batch_size,
        seed=checks.seed(seed),
        steps_per_call=None if steps_per_call is None else checks.whole("steps_per_call", steps_per_call),
        why_plain=checked.why_plain(engine),
        progress=progress,
        loggers=checked_loggers(loggers),
        restore_best=checked.flag("restore_best", restore_best),
    )
    with signals.during_setup():
        checked.require_agreement(model, settings)
        plan = make_plan(
            model, train_ds, optimizer, settings, loss_fn=loss_fn, train_step=train_step, eval_step=eval_step,
            mesh=mesh, batch_axis=batch_axis,
        )  # fmt: skip
        run = train(plan, settings, signals, watch)
    signals.deliver()
    return run
