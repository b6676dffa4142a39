"""Make copies of two versions of a program comparable, for `gradsleuth compare --git`."""
