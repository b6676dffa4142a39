"""Compare an evaluation with training, on copies of their samples."""
