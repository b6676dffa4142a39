"""`gradsleuth rule`: list the rules, or explain one."""

import click

from gradsleuth.rules import catalogue

_CHECK_FUNCTIONS = {"gradient/finite-differences": "check_gradients", "model/cannot-overfit": "check_overfit"}


@click.command()
@click.argument("name", required=False, metavar="[RULE]")
def rule(name: str | None) -> None:
    """List the rules and experiments, or those of a family, or explain one."""
    for rule, check in _CHECK_FUNCTIONS.items():
        if rule not in catalogue.experiments() and name is not None and name.lower() in (rule, rule.partition("/")[2]):
            click.echo(f"{rule}\n\nOnly gradsleuth.{check}() gives this finding. See that function's docstring.")
            return
    manuals = catalogue.manuals() | {each: entry.manual for each, entry in catalogue.experiments().items()}
    try:
        names = list(manuals) if name is None else catalogue.matching(name, with_experiments=True)
    except ValueError as error:
        raise click.UsageError(str(error)) from error
    marks = dict.fromkeys(catalogue.experiments(), " (an experiment of `gradsleuth check`)")
    if len(names) == 1:
        click.echo(f"{names[0]}{marks.get(names[0], '')}\n\n{manuals[names[0]]}")
        if names[0] in _CHECK_FUNCTIONS:
            click.echo(f"\ngradsleuth.{_CHECK_FUNCTIONS[names[0]]}() gives this finding too.")
        return
    width = max(map(len, names))
    for each in names:
        click.echo(f"{each:{width}}  {manuals[each].splitlines()[0]}{marks.get(each, '')}")
