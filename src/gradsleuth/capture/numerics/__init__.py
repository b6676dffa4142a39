"""Detect NaN and infinity on every step."""
