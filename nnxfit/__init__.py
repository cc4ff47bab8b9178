"""A fast, exact and resumable `fit` for Flax NNX models."""

from nnxfit import data, metrics, models, optim, privacy
from nnxfit._callbacks.best import Best
from nnxfit._callbacks.checkpoint import Checkpoint
from nnxfit._callbacks.early_stop import EarlyStop
from nnxfit._callbacks.evaluate import Evaluate
from nnxfit._callbacks.user import Callback
from nnxfit._checkpoint.model import load_ckpt, save_ckpt
from nnxfit._engine.fsdp import fsdp
from nnxfit._export import export
from nnxfit._fit.fit import fit
from nnxfit._fit.load_run import load_run
from nnxfit._inference import evaluate, predict
from nnxfit._loop.period import Period
from nnxfit._loop.run import Run
from nnxfit._range_test import find_lr
from nnxfit._report.parameters import parameter_table
from nnxfit._steps.clock import Clock
from nnxfit._steps.defaults import eval_step, loss_fn
from nnxfit._steps.gradient import gradient_step
from nnxfit._steps.natural import natural_gradient_step
from nnxfit._steps.readings import Mean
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
    "data",
    "eval_step",
    "evaluate",
    "export",
    "find_lr",
    "fit",
    "fsdp",
    "gradient_step",
    "load_ckpt",
    "load_run",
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
