"""Find how many updates the program means to make, from the frames of its running loop."""

from __future__ import annotations

import ast
import contextlib
import math
import sys
from types import FrameType

from gradsleuth.analysis.code import source
from gradsleuth.capture.core.frames import Author, authors, outward
from gradsleuth.interventions.step import CannotRun, as_cannot_run

_WRAPPERS = ("enumerate", "tqdm", "track", "zip", "iter")  # These give no more items than their first argument has.


def planned_updates(window: int) -> int | None:
    """Return a trainer's own count, or the product of the loops' lengths, or None if a loop has no known end."""
    frames = list(outward(sys._getframe()))
    with contextlib.suppress(CannotRun), as_cannot_run():
        for frame in frames:
            owner = frame.f_locals.get("self") if authors[frame.f_code.co_filename] is Author.PACKAGE else None
            if any(kind.__name__ == "Trainer" for kind in type(owner).__mro__):
                planned = getattr(owner.state, "max_steps", None) or owner.estimated_stepping_batches  # type: ignore[union-attr]
                return int(planned) if planned > 0 else None
        own = (frame for frame in frames if authors[frame.f_code.co_filename] is Author.USER)
        lengths = [_rounds(loop, frame) for frame in own for loop in _loops_around(frame)]
        return math.prod(lengths) // window if lengths else None
    return None


def _loops_around(frame: FrameType) -> list[ast.For | ast.While]:
    loops = (each for each in source.all_nodes(frame.f_code.co_filename) if isinstance(each, ast.For | ast.While))
    return [
        each for each in loops if frame.f_code.co_firstlineno <= each.lineno <= frame.f_lineno <= (each.end_lineno or 0)
    ]


def _rounds(loop: ast.For | ast.While, frame: FrameType) -> int:
    if isinstance(loop, ast.While):
        raise CannotRun("a while loop has no known length")
    items = loop.iter
    while isinstance(items, ast.Call) and items.args and source.last_name(items.func) in _WRAPPERS:
        items = items.args[0]
    return len(eval(compile(ast.Expression(items), "<loop>", "eval"), frame.f_globals | dict(frame.f_locals)))
