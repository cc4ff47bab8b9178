"""The models and the contenders of real_models.py."""
