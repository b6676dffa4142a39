"""The experiments of `gradsleuth check` that stop the program after a save and start it again. None imports torch."""
