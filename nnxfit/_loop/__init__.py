"""The host loop: what is due when, signals, and the `Run` that callbacks see."""
