"""Cache the call sites of a steady loop, so that a call which repeats an earlier one only appends to a log.

This shortcut within the fast path halves the cost of watching a model whose step takes a millisecond. Each Python
function that runs between two of PyTorch's operators costs such a model about 0.2% of its step. The wrappers here
therefore call as little as they can, and catch their own exceptions. Any call that differs takes the general path.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from threading import get_ident
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from gradsleuth.capture.core import values
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.frames import Author, authors, hide_our_frames
from gradsleuth.capture.core.patches import Enter, Patches, disguise
from gradsleuth.capture.core.step_clock import StepClock
from gradsleuth.facts.base import Fact
from gradsleuth.facts.loop import Backward, Update, ZeroGrad

MAX_LOSS_RATIO = 8.0  # A loss of more than this many times the cached one may be a spike, and takes the general path.
MAX_SITES = 16  # Call sites that are cached for each type of fact.

_internals: Any = torch._C


@dataclass(slots=True, eq=False)
class _CachedCall:
    """A call from one bytecode instruction of the program, with the fact that it last produced."""

    fact: Any
    depth: int
    """The number of frames from our wrapper out to the program's frame."""
    code: CodeType
    instruction: int
    predecessors: set[_CachedCall | None] = field(default_factory=set)
    """The calls that have come directly before this one. After any other call, it is not a repeat."""
    detail: Any = None


class CallCache:
    def __init__(self, clock: StepClock, boundary: ErrorBoundary) -> None:
        self.log: list[Any] = []
        """An entry is a fact, or for a backward pass a tuple from which `take` builds one."""
        self.on_pass: Callable[[Backward, bool, int, int], None] = lambda fact, retained, nodes, updates: None
        """This gets each logged backward pass, its `retain_graph`, and the counts of nodes and updates by then."""
        self.on_every_thread: Callable[[Sequence[Any], Any], None] | None = None
        """This gets the roots of a backward pass or an optimizer that steps, even on a thread that is not watched."""
        self._clock, self._boundary = clock, boundary
        self._calls: dict[type, list[_CachedCall]] = {Backward: [], ZeroGrad: [], Update: []}
        self._previous: _CachedCall | None = None
        self._in_update = False
        self._thread = 0
        self._wrappers: set[CodeType] = set()

    def clear(self) -> None:
        self._previous = None
        for calls in self._calls.values():
            calls.clear()

    def add(self, fact: Backward | ZeroGrad | Update, detail: Any = None) -> None:
        """Cache the current call site, so that an identical call skips the hook. Call this after publishing `fact`."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame.f_code not in self._wrappers:
            frame = frame.f_back
        depth, calls = 0, self._calls[type(fact)]
        while frame is not None and authors[frame.f_code.co_filename] is not Author.USER:
            frame, depth = frame.f_back, depth + 1
        if frame is None or len(calls) >= MAX_SITES:
            self._previous = None
            return
        place = (depth, frame.f_code, frame.f_lasti)
        call = next((each for each in calls if (each.depth, each.code, each.instruction) == place), None)
        if call is None:
            calls.append(call := _CachedCall(fact, *place))
        call.fact, call.detail = fact, detail
        call.predecessors.add(self._previous)
        self._previous, self._thread = call, get_ident()

    def take(self) -> Iterator[Fact]:
        """Empty the log, and yield its entries as facts."""
        log, self.log = self.log, []
        for entry in log:
            if type(entry) is tuple:
                cached, retained, step, loss, nodes, updates = entry
                entry = Backward(step, cached.site, loss, cached.modes, cached.layout)
                self.on_pass(entry, retained, nodes, updates)
            yield entry

    def observe_backward(self, patches: Patches, owner: Any, name: str, enter: Enter) -> None:
        """Patch the engine's entry point, so that `enter` sees only the backward passes that are not repeats."""
        original, clock, boundary, find = getattr(owner, name), self._clock, self._boundary, self._find

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            try:
                call = loss = None
                try:  # The last backward pass of the fast path must run the hooks, so this looks one step ahead.
                    call = None if is_dynamo_compiling() else find(Backward, 1)
                    loss = None if call is None else _usual_loss(args, kwargs, call.fact.loss)
                except Exception as error:  # noqa: BLE001 - the boundary records it
                    boundary.absorb(error)
                if call is None or loss is None:
                    if not is_dynamo_compiling() and self.on_every_thread and kwargs.get("accumulate_grad"):
                        boundary.run(self.on_every_thread, args[0], None)
                    return general(*args, **kwargs)
                result = original(*args, **kwargs)
                try:
                    clock.step += 1
                    self.log.append(
                        (call.fact, args[2], clock.step, loss, values.next_sequence_number(), clock.updates)
                    )
                    self._previous = call
                except Exception as error:  # noqa: BLE001 - the boundary records it
                    boundary.absorb(error)
                return result
            except BaseException as error:
                hide_our_frames(error)
                raise

        general = self._patch(patches, owner, name, enter, wrapper)

    def observe_zero_grad(self, patches: Patches, owner: type, enter: Enter) -> None:
        """Patch `owner.zero_grad`, so that `enter` sees only the calls that are not repeats."""
        original, boundary, find = vars(owner)["zero_grad"], self._boundary, self._find

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            try:
                call = None
                try:
                    call = None if is_dynamo_compiling() else find(ZeroGrad)
                except Exception as error:  # noqa: BLE001 - the boundary records it
                    boundary.absorb(error)
                if call is None or self._previous is call:
                    return general(*args, **kwargs)
                self.log.append(call.fact)
                self._previous = call
                return original(*args, **kwargs)
            except BaseException as error:
                hide_our_frames(error)
                raise

        general = self._patch(patches, owner, "zero_grad", enter, wrapper)

    def step_hooks(self, before: Callable[..., None], after: Callable[..., None]) -> tuple[Any, Any]:
        """Return optimizer step hooks that call `before` and `after` only for the steps that are not repeats."""
        clock, boundary, find = self._clock, self._boundary, self._find

        def begins(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if is_dynamo_compiling():
                return
            self._in_update = False
            try:
                call = find(Update)
                if call is not None and len(args) == 1 and not kwargs:
                    tracked, address, has_state = call.detail
                    groups, rates, count = optimizer.param_groups, call.fact.rates, tracked.fact.updates + 1
                    same = id(optimizer) == address and len(groups) == len(rates) and bool(optimizer.state) is has_state
                    for index in range(len(rates) * same):
                        same = same and groups[index].get("lr") is rates[index]
                    # The audit may want an update whose number is a power of two. Any other is counted here and now.
                    if same and tracked.step != clock.step and count & (count - 1):
                        tracked.fact.updates, tracked.step = count, clock.step
                        clock.updates += 1
                        self.log.append(call.fact)
                        self._previous, self._in_update = call, True
                        return
            except Exception as error:  # noqa: BLE001 - the boundary records it
                boundary.absorb(error)
            if self.on_every_thread is not None:
                boundary.run(self.on_every_thread, (), optimizer)
            before(optimizer, args, kwargs)

        def ends(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if not is_dynamo_compiling() and not self._in_update:
                after(optimizer, args, kwargs)

        for hook in (begins, ends):
            disguise(hook)
            self._wrappers.add(hook.__code__)
        return begins, ends

    def _find(self, kind: type, ahead: int = 0) -> _CachedCall | None:
        """Return the cached call that the calling wrapper's call repeats, if the fast path lasts `ahead` more steps."""
        clock = self._clock
        if clock.step + ahead < clock.fast_until and get_ident() == self._thread == clock.threads.ident:
            for call in self._calls[kind]:
                if self._previous in call.predecessors:
                    try:
                        frame = sys._getframe(call.depth + 1)
                    except ValueError:  # The stack is not that deep.
                        continue
                    if frame.f_lasti == call.instruction and frame.f_code is call.code:
                        return call
        return None

    def _patch(self, patches: Patches, owner: Any, name: str, enter: Enter, wrapper: Any) -> Any:
        """Install the general wrapper for `enter` with `wrapper` on top of it, and return the general one."""
        patches.observe(owner, name, enter)
        general = getattr(owner, name)
        disguise(wrapper)
        self._wrappers.add(wrapper.__code__)
        patches.replace(owner, name, functools.update_wrapper(wrapper, general))
        return general


def _usual_loss(args: tuple[Any, ...], kwargs: dict[str, Any], earlier: float) -> float | None:
    """Return the loss of a plain backward pass from one number on the CPU.

    Return None for any other pass, for a possible spike, and if a torch mode is on that would notice our reading it.
    """
    if len(args) < 4 or args[3] or len(args[0]) != 1 or not kwargs.get("accumulate_grad"):
        return None
    root = args[0][0]
    if type(root) is not Tensor or _internals._len_torch_dispatch_stack() or _internals._len_torch_function_stack():
        return None
    loss = root.item() if root.is_cpu and not root.ndim else None
    return loss if type(loss) is float and abs(loss) <= MAX_LOSS_RATIO * abs(earlier) else None
