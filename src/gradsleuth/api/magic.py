"""The `%%gradsleuth` cell magic. Only IPython loads this module, so it is safe to import IPython here."""

from __future__ import annotations

import argparse
import ast
import shlex
from typing import Any, NoReturn

from IPython.core.error import UsageError

from gradsleuth.api.watch import watch
from gradsleuth.facts import settings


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


def register(shell: Any) -> None:
    def gradsleuth(line: str, cell: str) -> Any:
        """Run the cell under gradsleuth.watch().

        %%gradsleuth [--steps N] [--select RULES] [--ignore RULES] [--deep-at STEPS] [--no-deep] [--audit WHAT]
                     [--stop-on error|warning] [--as NAME]

        `--as run` keeps the result in a variable of that name.
        """
        try:
            options = vars(_Parser().parse_args(shlex.split(line, comments=True)))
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

    shell.register_magic_function(gradsleuth, "cell")
