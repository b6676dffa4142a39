"""Record the operators and the autograd graph of one step."""
