"""Observe the calls of the training loop: the model, backward, optimizers and schedulers."""
