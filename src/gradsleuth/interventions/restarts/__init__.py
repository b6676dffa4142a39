"""The part of the checkpoint experiments that runs in a copy of the program. `drills/` starts the copies."""
