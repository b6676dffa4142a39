"""Summarise tensors and settings, so that `gradsleuth compare` can compare two runs."""
