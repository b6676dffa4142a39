"""The cheapest path through a coasting step: a call that repeats a recent one exactly is only written to a log.

Each function that runs between two of PyTorch's operators costs a tiny model about 0.2% of its step, so these are flat,
and hand their faults to the fuse themselves. Whatever differs from a habit takes the general path, which forms it anew.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from threading import get_ident
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from gradsleuth.capture.core import values
from gradsleuth.capture.core.frames import Author, authors, hide_our_frames
from gradsleuth.capture.core.patches import Patches, disguise
from gradsleuth.facts.base import Fact
from gradsleuth.facts.loop import Backward, Update, ZeroGrad

if TYPE_CHECKING:
    from gradsleuth.capture.control.scene import Scene

HEADROOM = 8.0  # Times a habit's loss. A higher one may be a spike.
MAX_HABITS = 16  # Of each kind.

_internals: Any = torch._C


@dataclass(slots=True, eq=False)
class Habit:
    """A call from one instruction of the program."""

    fact: Any
    depth: int
    """Frames out from our wrapper."""
    code: CodeType
    instruction: int
    after: set[Habit | None] = field(default_factory=set)
    """The calls that it has followed."""
    detail: Any = None


class Habits:
    def __init__(self, scene: Scene) -> None:
        self.log: list[Any] = []
        """Facts, and for each backward pass its habit, step, loss, and the count of graph nodes and of updates."""
        self.on_pass: Callable[[Backward, bool, int, int], None] = lambda fact, retained, nodes, updates: None
        self.in_update = False
        self._scene = scene
        self._known: dict[type, list[Habit]] = {Backward: [], ZeroGrad: [], Update: []}
        self._previous: Habit | None = None
        self._thread = 0
        self._wrappers: set[CodeType] = set()

    def forget(self) -> None:
        self._previous = None
        for habits in self._known.values():
            habits.clear()

    def form(self, fact: Backward | ZeroGrad | Update, detail: Any = None) -> None:
        """Call it on the general path, once the fact has been let wait."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame.f_code not in self._wrappers:
            frame = frame.f_back
        depth, habits = 0, self._known[type(fact)]
        while frame is not None and authors[frame.f_code.co_filename] is not Author.USER:
            frame, depth = frame.f_back, depth + 1
        if frame is None or len(habits) >= MAX_HABITS:
            self._previous = None
            return
        place = (depth, frame.f_code, frame.f_lasti)
        habit = next((each for each in habits if (each.depth, each.code, each.instruction) == place), None)
        if habit is None:
            habits.append(habit := Habit(fact, *place))
        habit.fact, habit.detail = fact, detail
        habit.after.add(self._previous)
        self._previous, self._thread = habit, get_ident()

    def take(self) -> Iterator[Fact]:
        log, self.log = self.log, []
        for entry in log:
            if type(entry) is tuple:
                model, retained, step, loss, nodes, updates = entry
                entry = Backward(step, model.site, loss, model.modes, model.layout)
                self.on_pass(entry, retained, nodes, updates)
            yield entry

    def _find(self, kind: type, ahead: int = 0) -> Habit | None:
        """For the call of the wrapper that asks. A pass looks `ahead`, since the last one needs its full ending."""
        scene = self._scene
        if scene.step + ahead < scene.attention.coasts_until and get_ident() == self._thread:
            for habit in self._known[kind]:
                if self._previous in habit.after:
                    try:
                        frame = sys._getframe(habit.depth + 1)
                    except ValueError:
                        continue
                    if frame.f_lasti == habit.instruction and frame.f_code is habit.code:
                        return habit
        return None

    def shortcut_backward(self, patches: Patches, owner: Any, name: str, observe: Callable[[], None]) -> None:
        original, scene, find = getattr(owner, name), self._scene, self._find

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            try:
                habit = loss = None
                try:
                    habit = None if is_dynamo_compiling() else find(Backward, 1)
                    loss = None if habit is None else _usual_loss(args, kwargs, habit.fact.loss)
                except Exception as error:  # noqa: BLE001 - it is recorded
                    scene.boundary.absorb(error)
                if habit is None or loss is None:
                    return general(*args, **kwargs)
                result = original(*args, **kwargs)
                try:
                    scene.step += 1
                    self.log.append((habit.fact, args[2], scene.step, loss, values.nodes_made(), scene.updates))
                    self._previous = habit
                except Exception as error:  # noqa: BLE001 - it is recorded
                    scene.boundary.absorb(error)
                return result
            except BaseException as error:
                hide_our_frames(error)
                raise

        general = self._put(patches, owner, name, observe, wrapper)

    def shortcut_clear(self, patches: Patches, owner: Any, name: str, observe: Callable[[], None]) -> None:
        original, scene, find = getattr(owner, name), self._scene, self._find

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            try:
                habit = None
                try:
                    habit = None if is_dynamo_compiling() else find(ZeroGrad)
                except Exception as error:  # noqa: BLE001 - it is recorded
                    scene.boundary.absorb(error)
                if habit is None or self._previous is habit:
                    return general(*args, **kwargs)
                self.log.append(habit.fact)
                self._previous = habit
                return original(*args, **kwargs)
            except BaseException as error:
                hide_our_frames(error)
                raise

        general = self._put(patches, owner, name, observe, wrapper)

    def shortcut_update(self, before: Callable[..., None], after: Callable[..., None]) -> tuple[Any, Any]:
        """The hooks to register in place of these. The update is counted as it begins."""
        scene, find = self._scene, self._find

        def begins(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if is_dynamo_compiling():
                return
            self.in_update = False
            try:
                habit = find(Update)
                if habit is not None and len(args) == 1 and not kwargs:
                    held, address, has_state = habit.detail
                    groups, rates, count = optimizer.param_groups, habit.fact.rates, held.fact.updates + 1
                    same = id(optimizer) == address and len(groups) == len(rates) and bool(optimizer.state) is has_state
                    for at in range(len(rates) * same):
                        same = same and groups[at].get("lr") is rates[at]
                    if same and held.step != scene.step and count & (count - 1):
                        held.fact.updates, held.step = count, scene.step
                        scene.updates += 1
                        self.log.append(habit.fact)
                        self._previous, self.in_update = habit, True
                        return
            except Exception as error:  # noqa: BLE001 - it is recorded
                scene.boundary.absorb(error)
            before(optimizer, args, kwargs)

        def ends(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if not is_dynamo_compiling() and not self.in_update:
                after(optimizer, args, kwargs)

        for hook in (begins, ends):
            disguise(hook)
            self._wrappers.add(hook.__code__)
        return begins, ends

    def _put(self, patches: Patches, owner: Any, name: str, observe: Callable[[], None], wrapper: Any) -> Any:
        """Returns the general wrapper, which `observe` puts in place."""
        observe()
        general = getattr(owner, name)
        disguise(wrapper)
        self._wrappers.add(wrapper.__code__)
        patches.replace(owner, name, functools.update_wrapper(wrapper, general))
        return general


def _usual_loss(args: tuple[Any, ...], kwargs: dict[str, Any], earlier: float) -> float | None:
    """Of a plain pass from one number on the host, with no mode to notice the reading. None if it is a spike."""
    if len(args) < 4 or args[3] or len(args[0]) != 1 or not kwargs.get("accumulate_grad"):
        return None
    root = args[0][0]
    if type(root) is not Tensor or _internals._len_torch_dispatch_stack() or _internals._len_torch_function_stack():
        return None
    loss = root.item() if root.is_cpu and not root.ndim else None
    return loss if type(loss) is float and abs(loss) <= HEADROOM * abs(earlier) else None
