"""Track the program's parameters and modules."""
