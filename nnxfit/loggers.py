"""Experiment trackers, for `fit(..., loggers=[...])`."""

from nnxfit._report.mlflow import MLflow
from nnxfit._report.wandb import WandB

__all__ = ["MLflow", "WandB"]
