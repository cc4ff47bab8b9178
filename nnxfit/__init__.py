"""A fast, exact and resumable `fit` for Flax NNX models."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nnxfit import data, loggers, metrics, models, optim, privacy
    from nnxfit._base.period import Period
    from nnxfit._base.task import Task
    from nnxfit._engine.fsdp import fsdp
    from nnxfit._export import export
    from nnxfit._inference import evaluate, predict
    from nnxfit._job.defaults import eval_step, loss_fn, natural_gradient_step
    from nnxfit._range_test import find_lr
    from nnxfit._report.listing import list_runs
    from nnxfit._report.parameters import parameter_table
    from nnxfit._run.actions import Evaluate
    from nnxfit._run.best import Best
    from nnxfit._run.callbacks import Callback, EarlyStop
    from nnxfit._run.checkpointer import Checkpoint
    from nnxfit._run.fit import fit
    from nnxfit._run.run import Run, load_run
    from nnxfit._run.watch import Watch
    from nnxfit._steps.clock import Clock
    from nnxfit._steps.gradient import gradient_step
    from nnxfit._steps.readings import Mean
    from nnxfit._store.model import load_ckpt, save_ckpt
    from nnxfit._sweep.sweep import sweep
    from nnxfit.optim._schedule import lr_schedule

__all__ = [
    "Best",
    "Callback",
    "Checkpoint",
    "Clock",
    "EarlyStop",
    "Evaluate",
    "Mean",
    "Period",
    "Run",
    "Task",
    "Watch",
    "data",
    "eval_step",
    "evaluate",
    "export",
    "find_lr",
    "fit",
    "fsdp",
    "gradient_step",
    "list_runs",
    "load_ckpt",
    "load_run",
    "loggers",
    "loss_fn",
    "lr_schedule",
    "metrics",
    "models",
    "natural_gradient_step",
    "optim",
    "parameter_table",
    "predict",
    "privacy",
    "save_ckpt",
    "sweep",
]

# Each name is imported when it is first used, so that the `nnxfit` command and `list_runs` start without JAX.
_MODULE_OF = {
    "Best": "_run.best",
    "Checkpoint": "_run.checkpointer",
    "EarlyStop": "_run.callbacks",
    "Evaluate": "_run.actions",
    "Callback": "_run.callbacks",
    "Watch": "_run.watch",
    "load_ckpt": "_store.model",
    "save_ckpt": "_store.model",
    "fsdp": "_engine.fsdp",
    "export": "_export",
    "fit": "_run.fit",
    "load_run": "_run.run",
    "evaluate": "_inference",
    "predict": "_inference",
    "Period": "_base.period",
    "Run": "_run.run",
    "find_lr": "_range_test",
    "list_runs": "_report.listing",
    "parameter_table": "_report.parameters",
    "Clock": "_steps.clock",
    "eval_step": "_job.defaults",
    "loss_fn": "_job.defaults",
    "gradient_step": "_steps.gradient",
    "natural_gradient_step": "_job.defaults",
    "Task": "_base.task",
    "Mean": "_steps.readings",
    "sweep": "_sweep.sweep",
    "lr_schedule": "optim._schedule",
}

if not TYPE_CHECKING:  # a type checker would take any misspelt name for valid

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'nnxfit' has no attribute {name!r}")
        module = importlib.import_module(f"nnxfit.{_MODULE_OF.get(name, name)}")
        globals()[name] = getattr(module, name) if name in _MODULE_OF else module
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, *(name for name in globals() if name.startswith("__"))]
