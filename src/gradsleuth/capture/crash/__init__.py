"""Collect evidence about an exception that has ended the program."""
