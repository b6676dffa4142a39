"""Observe collectives and `DistributedDataParallel`, and talk to the other ranks."""
