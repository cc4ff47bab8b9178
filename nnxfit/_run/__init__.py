"""A training run. Start at `fit.py`, which builds the parts, and `loop.py`, which drives them."""
