"""The ways to use gradsleuth from Python: `watch()`, the checks, the cell magic and the callbacks."""
