"""Answer questions about the operators and the autograd graph on one tape."""
