"""Compare the gradients that autograd gives with the true derivatives."""
