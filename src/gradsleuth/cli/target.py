"""Work out the command to watch from the arguments that follow gradsleuth's own options."""

import importlib.machinery
import importlib.util
import os
import shutil
import sys

import click

_TARGET = "gradsleuth.target"


class TargetCommand(click.Command):
    """A command whose options end at the script, at `-m` or at `--`. The rest goes to the program unchanged."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with_value = {name for p in self.params if isinstance(p, click.Option) and not p.is_flag for name in p.opts}
        end = 0
        while end < len(args) and args[end].startswith("-") and args[end] not in ("--", "-"):
            if args[end].startswith("-m"):
                break
            end += 2 if args[end] in with_value else 1
        ctx.meta[_TARGET] = args[end:]
        return super().parse_args(ctx, args[:end])

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["[OPTIONS]", "(SCRIPT | -m MODULE | -- COMMAND)", "[ARGS]..."]


def command(context: click.Context) -> list[str]:
    """Return the command line to start. Raise a usage error if it clearly cannot run."""
    words: list[str] = context.meta[_TARGET]
    if not words or words in (["--"], ["-m"]):
        raise click.UsageError("nothing to run: give a script, -m MODULE or -- COMMAND")
    first = words[0]
    if first == "--":
        if shutil.which(words[1]) is not None:
            return words[1:]
        if words[1].endswith(".py") and os.path.isfile(words[1]):
            return [sys.executable, *words[1:]]
        problem = "is not executable" if os.path.exists(words[1]) else "was not found"
        raise click.UsageError(f"the command {words[1]} {problem}")
    if first.startswith("-m"):
        _check_module(first[2:] or words[1])
    elif first != "-":
        _check_script(first, words, context.command.name)
    return [sys.executable, *words]


def _check_module(name: str) -> None:
    """Check only that the top-level package exists, since finding a submodule would run the user's code here."""
    top = name.partition(".")[0]
    if not top or not (importlib.machinery.PathFinder.find_spec(top, [os.getcwd()]) or importlib.util.find_spec(top)):
        raise click.UsageError(f"no module named {top or name}")


def _check_script(path: str, words: list[str], name: str | None) -> None:
    if not os.path.exists(path):
        hint = f"; to watch a command, write: gradsleuth {name} -- {' '.join(words)}" if shutil.which(path) else ""
        raise click.UsageError(f"no such script: {path}{hint}")
    if os.path.isdir(path) and not os.path.exists(os.path.join(path, "__main__.py")):
        raise click.UsageError(f"{path} is a folder with no __main__.py")
    if not os.access(path, os.R_OK):
        raise click.UsageError(f"cannot read {path}")
    if path.endswith(".sh"):
        raise click.UsageError(f"{path} is not Python; write: gradsleuth {name} -- bash {' '.join(words)}")
    if path.endswith(".ipynb"):
        raise click.UsageError(
            f"{path} is a notebook; run %load_ext gradsleuth in it, and start its training cell with %%gradsleuth"
        )
