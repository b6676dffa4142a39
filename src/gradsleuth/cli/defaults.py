"""Give the commands' options the project's settings as their defaults, so that a flag overrides the file."""

from typing import Any

import click
from click.core import ParameterSource

from gradsleuth._project import KEYS, settings

_PARAMETERS = {"json": "json_path", "html": "html_path"}
_KEYS_BY_COMMAND = {"run": tuple(KEYS), "report": ("fail-on",), "memory": ("out",), "backend": ("out",)}


def for_command(command: str) -> dict[str, Any]:
    """Return the project's settings that apply to a command, by the names of its parameters."""
    try:
        given = settings() if command in _KEYS_BY_COMMAND else {}
    except ValueError as error:
        raise click.UsageError(str(error)) from error
    keys = (key for key in given if key in _KEYS_BY_COMMAND[command])
    found = {_PARAMETERS.get(key, key.replace("-", "_")): given[key] for key in keys}
    return found | ({"paths": [given["out"]]} if command == "report" and "out" in given else {})


def is_overridden(context: click.Context, name: str, *, by: str) -> bool:
    """Return whether option `name` comes from the file, and the conflicting option `by` from the command line."""
    sources = context.get_parameter_source(name), context.get_parameter_source(by)
    return sources == (ParameterSource.DEFAULT_MAP, ParameterSource.COMMANDLINE)
