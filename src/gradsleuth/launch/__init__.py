"""Start the user's program as a child process. Nothing here imports torch or click."""
