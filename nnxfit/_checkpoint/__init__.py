"""Checkpoints on disk. docs/checkpoints.md describes the format."""
