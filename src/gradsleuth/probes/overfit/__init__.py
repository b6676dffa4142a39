"""Train on one batch, to see whether the model can fit it."""
