"""The models and the contenders of accelerator.py."""
