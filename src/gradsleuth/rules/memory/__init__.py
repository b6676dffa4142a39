"""Rules about memory that grows from step to step, or is held for no purpose."""
