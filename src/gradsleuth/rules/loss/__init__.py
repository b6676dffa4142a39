"""Faults that make the loss compute something other than what was intended."""
