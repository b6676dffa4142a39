"""Observe dataloaders, batches, labels and seeds."""
