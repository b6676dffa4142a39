"""Confine the copies of a program, and ask before starting one whose harmlessness cannot be guaranteed."""

import contextlib
import sys

import click

from gradsleuth.confinement import risks
from gradsleuth.confinement.layer import Scratch

unconfined_option = click.option(
    "--allow-unconfined", is_flag=True, help="Go on without asking where your files cannot be kept from changing."
)
host_option = click.option(
    "--allow-host",
    multiple=True,
    metavar="HOST[:PORT]",
    help="Let through POST and other writing requests to this server, such as one that generates text.",
)


def scratch(
    context: click.Context, command: list[str], allow_unconfined: bool, hosts: tuple[str, ...], *, once: bool = False
) -> Scratch:
    """Return the scratch space for the copies, which lasts as long as `context`. Raise an error without consent."""
    leaving = risks.of_command(command)
    try:
        space = context.with_resource(contextlib.closing(Scratch(hosts, may_leave=allow_unconfined or bool(leaving))))
    except OSError as error:
        raise click.ClickException(f"cannot create a scratch folder: {error.strerror}; set TMPDIR") from error
    risk = ", and ".join(filter(None, (risks.of_machine(space), leaving)))
    if not risk:
        return space
    if not allow_unconfined and not all(stream and stream.isatty() for stream in (sys.stdin, sys.stderr)):
        raise click.ClickException(f"{risk}; pass --allow-unconfined to start it anyway")
    click.echo(f"gradsleuth: {risk}", err=True)
    question = "Start the program anyway?" if once else "Start the program anyway, more than once?"
    if not allow_unconfined and not click.confirm(question, err=True):
        raise click.ClickException("the program was not started")
    return space
