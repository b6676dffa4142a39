"""Start the user's program as a child process. Nothing here imports torch or click."""


class LaunchError(Exception):
    """The program cannot be started as it was asked for. The message gives the cause."""
