"""`fit`'s settings, and the checks of its arguments that need neither data nor a device."""

import functools
import math
import warnings
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ParamSpec, TypeVar

from flax import nnx
from jax.sharding import Mesh

from nnxfit._base import checks, cluster, devices, files
from nnxfit._base.graph import Graph, without_intermediates
from nnxfit._base.period import Period
from nnxfit._base.task import Task
from nnxfit._compiler import jaxprs
from nnxfit._engine.layout import BatchAxis
from nnxfit._engine.runner import why_not_fast
from nnxfit._job.job import Augment
from nnxfit._report.user import AnyLogger
from nnxfit._run.actions import Evaluate
from nnxfit._run.best import Best
from nnxfit._run.callbacks import Callback, EarlyStop, saved_state
from nnxfit._run.checkpointer import Checkpoint
from nnxfit._run.watch import Watch
from nnxfit._steps.gradient import TrainStep
from nnxfit._store.storage import check_path
from nnxfit._types import Json, PyTree

_ORDER = "fit(model, train_ds, test_ds, optimizer, loss_fn, num_epochs, eval_step, ...)"
# These may differ between processes, or do not print alike.
_NOT_COMPARED = (
    "loss_fn",
    "train_step",
    "eval_step",
    "augment",
    "mesh",
    "batch_axis",
    "evaluations",
    "hparams",
    "progress",
    "loggers",
)
_OTHER_NAMES = {
    "num_epochs=": "epochs max_epochs n_epochs num_train_epochs",
    "until=Period(steps=...)": "steps max_steps num_steps",
    "the inputs and the labels together, as train_ds=(x, y)": "x y X",
    "train_ds=": "train_data train_dataset train_loader train_dataloaders",
    "test_ds=": "val_ds valid_ds eval_ds validation_data eval_dataset val_loader val_dataloaders",
    "test_ds=, made with nnxfit.data.split": "validation_split",
    "loss_fn=": "loss criterion",
    "an optimizer, such as optimizer=optax.adam(1e-3)": "lr learning_rate tx",
    "eval_step=, which returns a dict of them": "metrics",
    "progress=": "verbose",
    "microbatches=": "gradient_accumulation_steps accumulate_grad_batches",
}

P = ParamSpec("P")
T = TypeVar("T")
AnyCallback = Callback | Evaluate | Checkpoint | EarlyStop | Watch


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The arguments that say how a run goes, checked. `why_plain` is None where the fast engine runs it."""

    loss_fn: Callable[..., PyTree] | None
    train_step: TrainStep | None
    eval_step: Callable[..., PyTree] | None
    task: Task | None
    augment: Augment | None
    microbatches: int
    bfloat16: bool
    mesh: Mesh | None
    batch_axis: BatchAxis
    until: Period
    eval_freq: Period
    best: Best
    callbacks: list[AnyCallback]
    evaluations: list[Evaluate]  # every scored data set, `test_ds` first
    has_test_ds: bool
    log_name: str
    hparams: dict[str, Json]
    ckpt_root: Path | None
    log_root: Path | None
    resume: bool
    batch_size: int | None
    seed: int
    steps_per_call: int | None
    why_plain: str | None
    progress: bool
    loggers: list[AnyLogger]
    restore_best: bool

    def __post_init__(self) -> None:
        if self.augment is not None:
            checks.function("augment", self.augment, "augment(key, batch)")
        if self.ckpt_root is not None:
            check_path(self.ckpt_root)
        if files.in_bucket(self.ckpt_root) or files.in_bucket(self.log_root):
            files.check_url("log_name", self.log_name)
        if self.ckpt_root is None and (self.resume or any(isinstance(each, Checkpoint) for each in self.callbacks)):
            raise ValueError(f"{'resume=True' if self.resume else 'Checkpoint'} needs a ckpt_dir, got None.")
        if len(set(names := [each.name for each in self.evaluations])) < len(names):
            raise ValueError(f"Each evaluated set needs a name of its own ('test' is test_ds), got {names}.")
        if self.why_plain and (self.steps_per_call or 1) > 1:
            warnings.warn("steps_per_call is ignored: the engine 'nnx.jit' does one step a call.", stacklevel=5)
        for each in self.callbacks:
            if isinstance(each, Watch) and isinstance(each.every, int) and each.every > (self.until.epochs or math.inf):
                warnings.warn(
                    f"Watch(every={each.every}) counts epochs, and the run has only {self.until.epochs}, so it "
                    f"logs nothing. For steps, pass every=Period(steps={each.every}).",
                    stacklevel=5,
                )


def with_hints(fit: Callable[P, T]) -> Callable[P, T]:
    """Answers the names that other libraries give to `fit`'s arguments."""

    @functools.wraps(fit)
    def with_hints(*args: P.args, **kwargs: P.kwargs) -> T:
        if hints := [
            f"{name}=: pass {ours}" for ours, names in _OTHER_NAMES.items() for name in names.split() if name in kwargs
        ]:
            raise TypeError(f"fit has no argument {'. It has no '.join(hints)}.")
        return fit(*args, **kwargs)

    return with_hints


def why_plain(engine: object) -> str | None:
    if engine not in ("auto", "nnx.jit"):
        raise ValueError(f"engine must be 'auto' or 'nnx.jit', got {checks.brief(engine)}.")
    if engine == "nnx.jit":
        return "it was asked for"
    if not jaxprs.are_known():
        warnings.warn(f"fit takes the slower engine='nnx.jit', since {why_not_fast()}.", stacklevel=4)
    return why_not_fast()


def is_transformation(value: object) -> bool:
    return callable(getattr(value, "init", None)) and callable(getattr(value, "update", None))


def check_order(
    model: object,
    train_ds: object,
    test_ds: object,
    optimizer: object,
    loss_fn: object,
    eval_step: object,
    train_step: object,
) -> None:
    checks.model(model, _ORDER)
    for name, data in (("train_ds", train_ds), ("test_ds", test_ds)):
        if isinstance(data, nnx.Optimizer | nnx.Module) or is_transformation(data):
            raise TypeError(
                f"{name} must be data, got {checks.brief(data)}. The order is {_ORDER}. Without a test set, "
                "pass optimizer= by name."
            )
    if not (optimizer is None or isinstance(optimizer, nnx.Optimizer) or is_transformation(optimizer)):
        several = list(optimizer.values()) if isinstance(optimizer, Mapping) else optimizer
        if (
            not isinstance(several, tuple | list)
            or not several
            or not all(isinstance(x, nnx.Optimizer) for x in several)
        ):
            raise TypeError(
                "optimizer must be an nnx.Optimizer, an optax transformation such as optax.adam(1e-3), or None, "
                f"got {checks.brief(optimizer)}. The order is {_ORDER}."
            )
        if train_step is None:
            raise TypeError("Several optimizers need a train_step(model, optimizer, batch, clock) that uses them.")
    forms = {
        "loss_fn": (loss_fn, f"loss_fn(outputs, labels), in the order {_ORDER}"),
        "eval_step": (eval_step, "eval_step(model, batch)"),
        "train_step": (train_step, "train_step(model, optimizer, batch, clock)"),
    }
    for name, (function, form) in forms.items():
        if function is not None:
            checks.function(name, function, form)


def period(name: str, value: object) -> Period:
    if not isinstance(value, Period):
        raise TypeError(f"{name} must be a Period, such as Period(steps=1000), got {checks.brief(value)}.")
    return value


def flag(name: str, value: object) -> bool:
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, got {checks.brief(value)}.")
    return bool(value)


def best(value: object) -> Best:
    if value is not None and not isinstance(value, Best):
        raise TypeError(f"best must be a Best, such as Best('loss'), got {checks.brief(value)}.")
    return value or Best()


def callbacks(values: Iterable[AnyCallback] | AnyCallback) -> list[AnyCallback]:
    values = list(values) if isinstance(values, Iterable) else [values]
    for value in values:
        if not isinstance(value, AnyCallback):
            raise TypeError(
                f"callbacks takes Callback, Evaluate, Checkpoint, EarlyStop and Watch, got {checks.brief(value)}. Wrap "
                "a function as Callback(fn, every=Period(epochs=1)). Pass a Best as best=, and a logger in loggers=."
            )
        if isinstance(value, Callback):
            saved_state(value.fn)  # refuses, before any training, a state that could not be saved
    if sum(isinstance(value, Checkpoint) for value in values) > 1:
        raise ValueError("A run takes one Checkpoint: two would remove each other's checkpoints.")
    return values


def require_agreement(model: nnx.Module, settings: Settings) -> None:
    """Processes that disagree would hang, or silently train different models."""
    if not cluster.several():
        return
    graph = Graph(without_intermediates(model))
    local = [a for a in graph.arrays if getattr(a, "is_fully_addressable", True)]
    weights = 0
    for array in local:
        weights = zlib.crc32(devices.to_host([array])[0].tobytes(), weights)
    shared = {k: v for k, v in vars(settings).items() if k not in _NOT_COMPARED} | {
        "log_root": settings.log_root is not None,
        "callbacks": [
            (type(each).__name__, *(getattr(each, name, None) for name in ("every", "after", "max_batches")))
            for each in settings.callbacks
        ],
        "the model's initial state (a checksum; use one seed)": weights,
    }
    names = {"ckpt_root": "ckpt_dir", "log_root": "whether there is a log_dir", "why_plain": "the engine"}
    cluster.require_equal({names.get(name, name): repr(value) for name, value in shared.items()})
