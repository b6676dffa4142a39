"""Run a disposable copy of a program on fake tensors, which have shapes and no memory, for `gradsleuth memory`."""
