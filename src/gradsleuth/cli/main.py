"""The `gradsleuth` command. A usage error prints one line on stderr, and gives exit status 2."""

import difflib
import importlib
import shlex
import sys

import click

from gradsleuth import _imports, _project
from gradsleuth._version import __version__
from gradsleuth.launch import LaunchError
from gradsleuth.record import RecordError

MISUSE = 2
INTERRUPTED = 130

_COMMANDS = {
    "run": "Run a training program, and say what is wrong with it.",
    "check": "Test a training program by experiment, on disposable copies.",
    "batch": "Show what the model is given and is trained to predict.",
    "report": "Show a finished, running or killed run.",
    "memory": "Show where a step's memory goes, and how to cut it.",
    "compare": "Say where two runs first diverge, and why.",
    "backend": "Check a device's kernels and optimizers.",
    "rule": "List the rules, or explain one.",
}
_PROJECT_KEYS = {
    "run": tuple(_project.KEYS),
    "check": ("out", "fail-on", "select", "ignore", "time-limit"),
    "report": ("fail-on",),
    "memory": ("out",),
    "backend": ("out",),
}


class _Commands(click.Group):
    """Imports a command only when it is used. The command `x` is the function `x` in the module `cli.x`."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            close = difflib.get_close_matches(cmd_name, _COMMANDS, n=1)
            hint = f"did you mean '{close[0]}'?" if close else f"the commands are {', '.join(_COMMANDS)}"
            raise click.UsageError(f"no such command '{cmd_name}'; {hint}")
        command: click.Command = getattr(importlib.import_module(f"gradsleuth.cli.{cmd_name}"), cmd_name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="gradsleuth")
@click.pass_context
def commands(context: click.Context) -> None:
    """Find out why PyTorch training is silently wrong: gradsleuth run train.py"""
    # The project's settings become the options' defaults, so that a flag overrides the file.
    name = context.invoked_subcommand or ""
    try:
        given = _project.settings() if name in _PROJECT_KEYS else {}
    except ValueError as error:
        raise click.UsageError(str(error)) from error
    defaults = {key.replace("-", "_"): value for key, value in given.items() if key in _PROJECT_KEYS[name]}
    if name == "report" and "out" in given:
        defaults["paths"] = [given["out"]]
    context.default_map = {name: defaults}


def main(arguments: list[str] | None = None) -> None:
    _imports.put_standard_library_first()
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        if arguments and arguments[0].endswith(".py"):
            raise click.UsageError(f"to watch a script, write: gradsleuth run {shlex.join(arguments)}")
        sys.exit(commands.main(arguments or ["--help"], prog_name="gradsleuth", standalone_mode=False))
    except (click.ClickException, LaunchError, RecordError) as error:
        from gradsleuth.reports import terminal

        terminal.error(error.format_message() if isinstance(error, click.ClickException) else str(error))
        sys.exit(MISUSE)
    except click.Abort:
        sys.exit(INTERRUPTED)
