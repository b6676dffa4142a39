"""The `%%gradsleuth` magic. Only IPython loads this module, so it is safe to import IPython here."""

from __future__ import annotations

import argparse
import ast
import functools
import shlex
from typing import Any, NoReturn

from IPython.core.error import UsageError

from gradsleuth.api import batch_magic
from gradsleuth.api.watch import watch
from gradsleuth.facts import settings
from gradsleuth.facts.data import previews


class _Parser(argparse.ArgumentParser):
    def __init__(self) -> None:
        super().__init__(add_help=False, allow_abbrev=False)
        self.add_argument("--steps", type=int)
        for option in ("--select", "--ignore", "--audit"):
            self.add_argument(option, action="append", default=[])
        for option in ("--deep-at", "--stop-on", "--as"):
            self.add_argument(option)
        self.add_argument("--no-deep", dest="deep", action="store_false")

    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


class _BatchParser(_Parser):
    def __init__(self) -> None:
        argparse.ArgumentParser.__init__(self, add_help=False, allow_abbrev=False)
        for option, most in (("--batches", previews.MAX_BATCHES), ("--samples", previews.MAX_SAMPLES)):
            self.add_argument(option, type=functools.partial(_count, most))
        self.set_defaults(batches=previews.BATCHES)


def _count(most: int, word: str) -> int:
    if not (word.isdecimal() and 1 <= int(word) <= most):
        raise argparse.ArgumentTypeError(f"expected a number from 1 to {most}, not '{word}'")
    return int(word)


def register(shell: Any) -> None:
    def gradsleuth(line: str, cell: str | None = None) -> Any:
        """Run the cell under gradsleuth.watch().

        %%gradsleuth [--steps N] [--select RULES] [--ignore RULES] [--deep-at STEPS] [--no-deep] [--audit WHAT]
                     [--stop-on error|warning] [--as NAME]

        `--as run` keeps the result in a variable of that name.

        %%gradsleuth batch [--batches N] [--samples N] shows the cell's first batches, and then stops the cell.
        %gradsleuth batch [OPTIONS] train.py shows those of a script, as the command line does.
        """
        block: Any
        try:
            words, name = shlex.split(line, comments=True), None
            if cell is None and words[:1] == ["batch"]:
                return batch_magic.show_script(words[1:])
            if cell is None:
                raise ValueError("start a cell that trains with it, or write: %gradsleuth batch train.py")
            if words[:1] == ["batch"]:
                block = batch_magic.showing_cell(**vars(_BatchParser().parse_args(words[1:])))
            else:
                options = vars(_Parser().parse_args(words))
                name = options.pop("as")
                block = watch(deep_at=settings.step_numbers(options.pop("deep_at")), **options)
        except ValueError as error:
            raise UsageError(f"%%gradsleuth: {error}") from None
        # A comment takes the place of the magic's line, so that the cell's lines keep their numbers.
        code = f"# %%gradsleuth {line}\n{shell.transform_cell(cell)}"
        file = shell.compile.cache(code, max(len(shell.history_manager.input_hist_raw) - 1, 0))
        tree = shell.transform_ast(shell.compile.ast_parse(code, file))
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        if name is not None:
            shell.user_ns[name] = block
        with block:
            scopes = (shell.user_global_ns, shell.user_ns)
            exec(shell.compile(tree, file, "exec"), *scopes)
            if last is not None:
                return eval(shell.compile(ast.Expression(last.value), file, "eval"), *scopes)
        return None

    shell.register_magic_function(gradsleuth, "line_cell")
