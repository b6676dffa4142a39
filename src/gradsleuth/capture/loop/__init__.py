"""Observe the calls of the training loop: the model, backward, optimizers, schedulers and checkpoints."""
