"""Checkpoints and the folders of runs. docs/checkpoints.md describes the format."""
