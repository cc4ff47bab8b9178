"""The one way in."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import jax
from flax import nnx
from jax.sharding import Mesh

from nnxfit._base import checks, cluster
from nnxfit._base.files import PathLike, local_path
from nnxfit._base.stopwatch import Stopwatch
from nnxfit._callbacks.best import Best
from nnxfit._checkpoint.runs import check_name
from nnxfit._engine.engine import Engine
from nnxfit._engine.layout import Layout
from nnxfit._fit import arguments
from nnxfit._fit import resume as resuming
from nnxfit._fit.agenda import Agenda
from nnxfit._fit.arguments import is_transformation
from nnxfit._fit.folders import Folders
from nnxfit._fit.plan import make_plan
from nnxfit._loop.feed import Feed
from nnxfit._loop.loop import Loop
from nnxfit._loop.period import Period, as_period
from nnxfit._loop.run import Run
from nnxfit._loop.signals import Interrupted
from nnxfit._report.console import Console
from nnxfit._report.hparams import plain
from nnxfit._report.jsonl import JsonFiles
from nnxfit._report.tensorboard import TensorBoard
from nnxfit._steps.complete import named_optimizers
from nnxfit.optim._spent import warn_if_spent


def fit(
    model: nnx.Module,
    train_ds: Any,
    test_ds: Any = None,
    optimizer: Any = None,
    loss_fn: Callable[..., Any] | None = None,
    num_epochs: int = 100,
    eval_step: Callable[..., Any] | None = None,
    eval_freq: int | Period = 1,
    log_name: str = "default",
    hparams: Any = None,
    *,
    batch_size: int | None = None,
    train_step: Callable[[Any, Any, Any, Any], Any] | None = None,
    until: Period | None = None,
    best: Best | None = None,
    callbacks: Iterable[Any] = (),
    ckpt_dir: PathLike | None = "checkpoints",
    log_dir: PathLike | None = "logs",
    resume: bool = False,
    seed: int = 0,
    mesh: Mesh | None = None,
    steps_per_call: int | None = None,
    progress: bool = True,
) -> Run:
    """Trains the model in place, logs to TensorBoard, and keeps the best model for `load_ckpt`.

    Args:
        model: any NNX module. Its `__call__` may take `rngs`, a flag such as `train`, and several or named
            inputs. Afterwards it holds the last state, and is in the mode that it came in.
        train_ds: a tuple or dict of whole arrays, an iterable of batches, or a function that returns one.
        test_ds: scored every `eval_freq` and at the last step. Without it, the final model is kept.
        optimizer: an `nnx.Optimizer`, whose `wrt` decides what trains; an optax transformation; or None for
            NAdam on a warmup-cosine schedule. With `train_step`, also a tuple or dict of optimizers.
        loss_fn: `loss_fn(outputs, labels)` or `loss_fn(outputs, labels, epoch)` returns a loss or
            `(loss, metrics)`. None means cross-entropy.
        num_epochs: the length of the run.
        eval_step: `eval_step(model, batch)` returns an accuracy or a dict of metrics. It may also be an
            `objective(model, batch, clock)`. None scores the loss, and accuracy where the labels are classes.
        eval_freq: a number of epochs, or a `Period`.
        log_name: the run's folders are named `<log_name>_<timestamp>`.
        hparams: a dict, dataclass or namespace, for TensorBoard's HParams tab and `hparams.json`.
        batch_size: examples in a batch, over all devices. Arrays default to 128. For other data, giving it
            says that the items are single examples.
        train_step: `train_step(model, optimizer, batch, clock)` mutates in place and returns metrics.
            `gradient_step` makes one from an objective.
        until: the length of the run as a `Period`, in place of `num_epochs`.
        best: which models to keep. None means the highest accuracy of classes, or else the lowest loss.
        callbacks: any of `Callback`, `Evaluate`, `Checkpoint` and `EarlyStop`.
        ckpt_dir: the root of the checkpoint folders, or None to write none.
        log_dir: the root of the log folders, or None to write none.
        resume: whether to continue the newest run of this `log_name`, bit for bit, if there is one.
        seed: decides the order of the data, `clock.key` and the `rngs` that the model is called with.
        mesh: a mesh with a `data` axis. None means the ambient mesh, or else all devices.
        steps_per_call: the most steps in one call to the device. None picks it from the step's size.
        progress: whether to print anything.

    Raises:
        FloatingPointError: if the loss becomes NaN or infinite.
    """
    watch = Stopwatch()
    arguments.check_order(model, train_ds, test_ds, optimizer, loss_fn, eval_step, train_step)
    until = as_period("num_epochs", num_epochs) if until is None else arguments.period("until", until)
    eval_freq = as_period("eval_freq", eval_freq)
    best, callbacks = arguments.best(best), arguments.callbacks(callbacks)
    log_name, hparams, seed = check_name("log_name", log_name), plain(hparams), checks.seed(seed)
    if steps_per_call is not None:
        steps_per_call = checks.whole("steps_per_call", steps_per_call)
    ckpt_root = None if ckpt_dir is None else local_path("ckpt_dir", ckpt_dir)
    log_root = None if log_dir is None else local_path("log_dir", log_dir)
    if ckpt_root is None:
        arguments.refuse_saving(resume, callbacks)
    arguments.require_agreement(
        model, callbacks, until=until, eval_freq=eval_freq, batch_size=batch_size, seed=seed, best=best,
        log_name=log_name, resume=resume, steps_per_call=steps_per_call, ckpt_dir=ckpt_root,
        has_log_dir=log_root is not None, has_test_ds=test_ds is not None,
    )  # fmt: skip

    evaluations = arguments.evaluations(test_ds, eval_freq, callbacks)
    layout = Layout(mesh, jax.tree.leaves(nnx.state((model, None if is_transformation(optimizer) else optimizer))))
    plan = make_plan(
        model, train_ds, evaluations, optimizer, loss_fn=loss_fn, train_step=train_step, eval_step=eval_step,
        batch_size=batch_size, until=until, seed=seed, layout=layout,
        ranked_by=[getattr(each, "metric", None) for each in (best, *callbacks)],
    )  # fmt: skip
    source, step, check = plan.training
    engine = Engine(
        model, plan.optimizer, step, set_mode=plan.set_mode, check=check,
        layout=layout, seed=seed, steps_per_call=steps_per_call, watch=watch,
    )  # fmt: skip
    run = Run(model, plan.optimizer)
    loop = Loop(run, engine, Feed(source, engine, watch), watch, until, eval_freq)
    folders = Folders(loop, log_name, ckpt_root, log_root, resuming.identity(plan, best, seed))
    agenda = Agenda(loop, plan.job, folders, watch, evaluations, test_ds is not None, best, callbacks)

    with ExitStack() as stack:
        stack.callback(folders.release)
        stack.callback(source.close)
        if resume:
            resuming.take_up_newest(loop, folders, agenda.keep_best)
        if run.status == "running":
            # Most mistakes show here, while no folder has been made and no step taken.
            agenda.prepare()
            if run.step == 0:
                warn_if_spent(named_optimizers(plan.optimizer))
        folders.open(agenda.keep_best)

        if cluster.leads() and run.log_dir:
            loop.reporters += [JsonFiles(hparams), TensorBoard(hparams, loop.first_unreported_step)]
        if cluster.leads() and progress:
            facts = {"devices": layout.describe(), **plan.facts(), **agenda.facts()}
            loop.reporters.append(Console(facts, until.epochs, loop.progress, ["train", *agenda.sets]))
        for reporter in loop.reporters:
            stack.callback(reporter.close, run)
        stack.callback(lambda: setattr(run, "timing", watch.read()))

        with loop.signals, engine.running(), watch("saving"):
            try:
                with watch("other"):
                    loop.train()
            except Interrupted as error:
                folders.close_after(error)
            except BaseException as error:
                folders.close_after(error)
                raise
            else:
                folders.close(keep_resume_point=resume)
    loop.signals.deliver()
    return run
