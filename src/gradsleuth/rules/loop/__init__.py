"""Faults in the order and frequency of the training loop's calls."""
