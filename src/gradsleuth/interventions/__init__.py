"""Change a disposable copy of the program for `gradsleuth check`. No other package may alter the training."""
