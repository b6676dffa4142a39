"""Tests that compute on copies of tensors, inside the watched process."""
