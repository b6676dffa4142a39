"""Measure memory, and find the tensors and graphs that outlive their step."""
