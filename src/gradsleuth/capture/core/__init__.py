"""What all of capture builds on: patching, error boundaries, stack frames, and safe reads of tensors."""
