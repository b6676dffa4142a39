"""The command line. It starts the user's program through `launch` and reports on its record. It never imports torch."""
