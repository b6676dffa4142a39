"""Keep our own frames from counting against the program's recursion limit.

Each wrapper adds a frame, which a recursive model pays at every level, and an observer needs dozens more. Once the
stack is deep, a wrapper therefore raises the limit during its call, by the number of frames that are ours. The program
runs out of frames where it would unwatched, and `sys.getrecursionlimit()` goes on returning its own limit.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from gradsleuth.capture.core.frames import WRAPPER_FILE

DEEP_SHARE = 4  # A stack is deep from a quarter of the limit on. A call through C counts twice, so that may be half.
OBSERVER_FRAMES = 300  # This is enough for our observers and rules, even when they import a module.
SPARE_FRAMES = 5  # The next wrapper or intercepted operator uses this many before it has raised the limit itself.

_get_limit, _set_limit = sys.getrecursionlimit, sys.setrecursionlimit


class Allowance:
    """The extra frames that one running wrapper needs."""

    __slots__ = ("extra", "frame", "wrappers")
    frame: int
    wrappers: int
    """The number of wrappers' frames on the stack, including this one's."""
    extra: int

    def for_program(self) -> None:
        self.extra = self.wrappers + SPARE_FRAMES
        _update_limit()

    def for_observer(self) -> None:
        self.extra = self.wrappers + OBSERVER_FRAMES
        _update_limit()

    def end(self) -> None:
        _allowances.pop(self.frame, None)
        _update_limit()


_allowances: dict[int, Allowance] = {}
"""The allowances by the `id` of their wrapper's frame, on all threads, since they share one limit."""
_program_limit = _true_limit = 0
_replaced: dict[str, Any] = {}


def allowance() -> Allowance | None:
    """Make room for the calling wrapper's observer, and return the allowance, or None unless the stack is deep."""
    try:
        sys._getframe(_get_limit() // DEEP_SHARE)
    except ValueError:
        return None
    _check_room()
    made, frame = Allowance(), sys._getframe(1)
    made.frame, made.wrappers = id(frame), 0
    outer: FrameType | None = frame
    while outer is not None and (outer is frame or id(outer) not in _allowances):
        made.wrappers += outer.f_code.co_filename == WRAPPER_FILE
        outer = outer.f_back
    made.wrappers += 0 if outer is None else _allowances[id(outer)].wrappers
    made.extra = made.wrappers + OBSERVER_FRAMES
    _allowances[made.frame] = made
    _update_limit()
    return made


def _check_room() -> None:
    """Raise RecursionError now if the stack is too deep for the present limit to be set again afterwards."""
    _set_limit(_get_limit())


def _update_limit() -> None:
    global _program_limit, _true_limit
    if _get_limit() != _true_limit:
        _program_limit = _get_limit()
    extra = 0
    for each in tuple(_allowances.values()):  # A comprehension would be one frame more than `_check_room` has.
        extra = each.extra if each.extra > extra else extra
    _true_limit = _program_limit + extra
    _set_limit(_true_limit)
    if extra and not _replaced:
        _replaced.update(getrecursionlimit=sys.getrecursionlimit, setrecursionlimit=sys.setrecursionlimit)
        vars(sys).update(_STAND_INS)
    elif not extra:
        vars(sys).update(_replaced)
        _replaced.clear()


def getrecursionlimit() -> int:
    return _program_limit if _get_limit() == _true_limit else _get_limit()


def setrecursionlimit(limit: int, /) -> None:
    global _program_limit, _true_limit
    _set_limit(limit)
    _program_limit = _true_limit = limit
    _update_limit()


_STAND_INS: dict[str, Callable[..., Any]] = {each.__name__: each for each in (getrecursionlimit, setrecursionlimit)}
