"""Experiment trackers, for `fit(..., loggers=[...])`."""

from nnxfit._report.mlflow_run import MLflow
from nnxfit._report.wandb_run import WandB

__all__ = ["MLflow", "WandB"]
