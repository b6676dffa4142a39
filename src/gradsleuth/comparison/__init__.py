"""Align the traces of two runs, and find where and why they diverge."""
