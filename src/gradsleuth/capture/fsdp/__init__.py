"""Recognise the user's parameters and modules under FSDP."""
