"""Notice `torch.autograd.Function`s at work, and keep copies of what the user's own ones compute."""

from __future__ import annotations

import inspect
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor

from gradsleuth.capture.core import values
from gradsleuth.capture.core.frames import definition, user_site
from gradsleuth.capture.core.internals import tree_leaves, tree_map_only
from gradsleuth.facts.subjects import Site
from gradsleuth.facts.tape import CustomCall

MAX_BYTES = 32 << 20  # Copied for one tape: small beside any model whose memory is tight.
MAX_OPERATORS = 200  # A longer forward is a solver, whose backward is rightly not its derivative.


@dataclass(frozen=True)
class Slot:
    """Stands for a tensor in a recorded call."""

    index: int


@dataclass
class Instruction:
    operator: Any
    args: Any
    kwargs: Any
    results: list[Slot] = field(default_factory=list)


@dataclass
class Recording:
    """One forward and its backward, enough to work out the true gradient without the user's code."""

    call: CustomCall
    skip_reason: str = ""
    given: dict[Slot, Tensor] = field(default_factory=dict)
    arguments: list[Slot | None] = field(default_factory=list)
    """For each tensor argument, its slot if it requires a gradient."""
    program: list[Instruction] = field(default_factory=list)
    unread: set[int] = field(default_factory=set)
    """The tensor arguments that no operator of the forward has read."""
    outputs: dict[int, Slot] = field(default_factory=dict)
    incoming: list[Tensor | None] = field(default_factory=list)
    returned: list[Tensor | None] = field(default_factory=list)


class CustomFunctions:
    """The custom calls of one tape."""

    def __init__(self) -> None:
        self.calls: dict[int, CustomCall] = {}
        self.recordings: dict[CustomCall, Recording] = {}
        self.current: CustomCall | None = None
        self._frame: FrameType | None = None
        self._recording: Recording | None = None
        self._slots: dict[int, tuple[Slot, Tensor]] = {}
        self._bytes = 0
        self._forwards: dict[CodeType | None, Any] = {}

    def follow(self, frame: FrameType | None) -> None:
        """Set `current` to the outermost custom forward on the stack."""
        outermost = None
        while frame is not None:
            if self._function_of(frame.f_code) is not None:
                outermost = frame
            frame = frame.f_back
        if outermost is not self._frame:
            self.leave()
            if outermost is not None:
                self._enter(outermost)

    def _function_of(self, code: CodeType) -> Any:
        """The Function that this is the forward of. `apply` itself has no Python frame from torch 2.14 on."""
        if code.co_name == "forward" and code not in self._forwards:
            self._forwards[code] = None
            kinds: list[Any] = [torch.autograd.function._SingleLevelFunction]
            for kind in kinds:
                kinds += type.__subclasses__(kind)
                if "forward" in vars(kind):
                    self._forwards[getattr(inspect.unwrap(kind.forward), "__code__", None)] = kind
        return self._forwards.get(code) if code.co_name == "forward" else None

    def leave(self) -> None:
        recording = self._recording
        if recording is not None and not recording.skip_reason:
            mutates = any(step.operator._schema.is_mutable for step in recording.program)
            for slot, tensor in self._slots.values():
                # Asking a view for its node rebuilds that node if the base has been written to.
                if slot not in recording.given or mutates:
                    node: Any = None if mutates and tensor._is_view() else tensor.grad_fn
                    if node is not None and node._sequence_nr() == recording.call.sequence:
                        recording.outputs[tensor.output_nr] = slot
        self.current = self._frame = self._recording = None
        self._slots = {}

    def note_escape(self) -> None:
        if self._recording is not None:
            self._recording.skip_reason = "its forward computes outside PyTorch"

    def note_operator(self, operator: Any, args: Any, kwargs: Any) -> Instruction | None:
        recording = self._recording
        if recording is None or recording.skip_reason:
            return None
        if getattr(operator, "namespace", "") != "aten":
            recording.skip_reason = f"its forward calls {operator}"
        elif torch.Tag.nondeterministic_seeded in operator.tags:
            recording.skip_reason = "its forward draws random numbers"
        elif torch.is_grad_enabled() or len(recording.program) >= MAX_OPERATORS:
            recording.skip_reason = "its forward runs a solver or builds a graph of its own"
        else:
            instruction = Instruction(operator, *tree_map_only(Tensor, self._given, (args, kwargs)))
            recording.program.append(instruction)
            return instruction
        return None

    def note_result(self, instruction: Instruction, result: Any) -> None:
        instruction.results = [self._slot(t) for t in tree_leaves(result) if isinstance(t, Tensor)]

    def copies(self, recording: Recording, gradients: tuple[Tensor | None, ...]) -> list[Tensor | None]:
        return [None if g is None else self._copy(recording, g) for g in gradients]

    def _enter(self, frame: FrameType) -> None:
        given = inspect.getargvalues(frame)
        args = [*map(given.locals.get, given.args), *given.locals.get(given.varargs or "", ())]
        context = args[0] if args and isinstance(args[0], torch.autograd.function.FunctionCtx) else None
        function = getattr(context, "_forward_cls", None) or self._function_of(frame.f_code)
        tensors = [value for value in args if isinstance(value, Tensor)]
        self._frame = frame
        self.current = call = CustomCall(
            function.__name__,
            user_site(frame.f_back),
            values.nodes_made() - 1,
            checkpoint="checkpoint" in function.__name__.lower(),
            any_input_requires_grad=any(tensor.requires_grad for tensor in tensors),
            backward_at=definition(function.backward),
        )
        if call.backward_at is not None:
            lines = inspect.unwrap(function.backward).__code__.co_lines()
            call.returns_at = Site(call.backward_at.file, max(line or 0 for _, _, line in lines))
        self.calls[call.sequence] = call
        repeat = any((c.name, c.site) == (call.name, call.site) for c in self.recordings)
        if call.backward_at is not None and call.any_input_requires_grad and not repeat:
            self._recording = self.recordings[call] = Recording(call)
            self._recording.arguments = [self._given(t) if t.requires_grad else None for t in tensors]
            self._recording.unread = {tensor._cdata for tensor in tensors}

    def _given(self, tensor: Tensor) -> Slot:
        if self._recording is not None:
            self._recording.unread.discard(tensor._cdata)
        known = tensor._cdata in self._slots
        slot = self._slot(tensor)
        if not known and self._recording is not None:
            copy = self._copy(self._recording, tensor)
            if copy is not None:
                self._recording.given[slot] = copy
        return slot

    def _slot(self, tensor: Tensor) -> Slot:
        if self._recording is None or not self._afford(self._recording, tensor):
            self._slots.clear()
            return Slot(-1)
        return self._slots.setdefault(tensor._cdata, (Slot(len(self._slots)), tensor))[0]

    def _copy(self, recording: Recording, tensor: Tensor) -> Tensor | None:
        with values.unobserved():
            return tensor.detach().clone() if self._afford(recording, tensor) else None

    def _afford(self, recording: Recording, tensor: Tensor) -> bool:
        if not recording.skip_reason and not values.has_plain_storage(tensor):
            recording.skip_reason = "it works on tensors that cannot be copied safely"
        if not recording.skip_reason:
            self._bytes += tensor.numel() * tensor.element_size()
            if self._bytes > MAX_BYTES:
                recording.skip_reason = f"its tensors exceed {MAX_BYTES >> 20} MB"
        return not recording.skip_reason
