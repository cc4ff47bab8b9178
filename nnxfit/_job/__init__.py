"""Working out what a job is, once and before it runs: from the settings, the model, the loss and the labels."""
