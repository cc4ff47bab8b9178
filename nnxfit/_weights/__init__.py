"""Weights in safetensors files, under other names, or in other layouts."""
