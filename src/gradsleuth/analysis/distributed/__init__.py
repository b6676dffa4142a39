"""Explain why replicas differ, and plan the units of FSDP."""
