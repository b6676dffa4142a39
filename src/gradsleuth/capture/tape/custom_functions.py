"""Detect calls of a `torch.autograd.Function`, and record the forward and backward of those that the user wrote."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor

from gradsleuth.capture.core import values
from gradsleuth.capture.core.frames import Author, authors, definition, user_site
from gradsleuth.capture.core.object_inspection import class_tree
from gradsleuth.capture.tape import replicas
from gradsleuth.capture.tape.recorded_calls import RecordedCall, Slot, record_call
from gradsleuth.facts.subjects import Site
from gradsleuth.facts.tape import CustomCall

MAX_BYTES = 32 << 20  # The copies of one tape's forwards may take this much, and so may those of its backwards.
MAX_OPERATORS = 200  # A longer forward is a solver, whose backward is rightly not its derivative.


@dataclass
class FunctionRecording:
    """One forward and its backward, with enough detail to compute the true gradient without the user's code."""

    call: CustomCall
    skip_reason: str = ""
    given: dict[Slot, Tensor] = field(default_factory=dict)
    """Copies of the tensors that the forward reads and does not compute."""
    arguments: list[Slot | None] = field(default_factory=list)
    """For each tensor argument, its slot if it requires a gradient."""
    operators: list[tuple[RecordedCall, list[Slot]]] = field(default_factory=list)
    """Each operator of the forward, with the slots of its results."""
    unread: set[int] = field(default_factory=set)
    """The tensor arguments that no operator of the forward has read."""
    outputs: dict[int, Slot] = field(default_factory=dict)
    results: dict[Slot, Tensor | None] = field(default_factory=dict)
    """Copies of the outputs. The operators do not give these if a custom kernel has computed a part of them."""
    incoming: list[Tensor | None] = field(default_factory=list)
    returned: list[Tensor | None] = field(default_factory=list)
    numbers: list[float] = field(default_factory=list)
    """The arguments that are Python floats."""
    backward: FunctionRecording | None = None
    """The backward's own operators. Its `arguments` are the incoming gradients, and its `outputs` those it returns."""


class CustomFunctions:
    """The calls of custom Functions on one tape."""

    def __init__(self, on_extension: Callable[[CustomCall, list[Tensor]], None]) -> None:
        """`on_extension` gets each call of a Function that may run kernels of its own, with its tensor arguments."""
        self._on_extension = on_extension
        self.recordings: dict[CustomCall, FunctionRecording] = {}
        self.current: CustomCall | None = None
        self._frame: FrameType | None = None
        self._own_number = 0
        """PyTorch's number for the current call's node."""
        self._recording: FunctionRecording | None = None
        self._slots: dict[int, tuple[Slot, Tensor]] = {}
        self._bytes: Counter[bool] = Counter()
        """The bytes that are held, by whether they are for replaying a backward."""
        self._forwards: dict[CodeType | None, Any] = {}

    def update_current(self, frame: FrameType | None) -> None:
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
        """Return the Function whose forward has this code. `apply` itself has no Python frame from torch 2.14 on."""
        if code.co_name == "forward" and code not in self._forwards:
            self._forwards[code] = None
            for function in class_tree(torch.autograd.function._SingleLevelFunction):
                if "forward" in vars(function):
                    self._forwards[getattr(inspect.unwrap(function.forward), "__code__", None)] = function
        return self._forwards.get(code) if code.co_name == "forward" else None

    def leave(self) -> None:
        """End the current forward, and note which of its tensors became the Function's outputs."""
        recording = self._recording
        if recording is not None and not recording.skip_reason and not self._in_backward:
            mutates = any(call.operator._schema.is_mutable for call, _ in recording.operators)
            for slot, tensor in self._slots.values():
                # Asking a view for its node rebuilds that node if the base has been written to.
                if slot not in recording.given or mutates:
                    node: Any = None if mutates and tensor._is_view() else tensor.grad_fn
                    if node is not None and node._sequence_nr() == self._own_number:
                        recording.outputs[tensor.output_nr] = slot
                        recording.results[slot] = self._copy(recording, tensor)
        self.current = self._frame = self._recording = None
        self._slots = {}

    def enter_backward(self, recording: FunctionRecording, incoming: tuple[Tensor | None, ...]) -> None:
        self.leave()
        recording.incoming = self._copies(recording, incoming)
        self._recording = recording.backward = FunctionRecording(recording.call, recording.skip_reason)
        recording.backward.arguments = [self._input_slot(gradient) for gradient in incoming if gradient is not None]

    def leave_backward(self, recording: FunctionRecording, outgoing: tuple[Tensor | None, ...]) -> None:
        if recording.backward is not None and recording.backward is self._recording:
            known = {i: self._slots.get(g._cdata) for i, g in enumerate(outgoing) if g is not None}
            recording.backward.outputs = {position: pair[0] for position, pair in known.items() if pair is not None}
        self.leave()
        recording.returned = self._copies(recording, outgoing)

    @property
    def _in_backward(self) -> bool:
        return self._recording is not None and self.current is None

    def note_escape(self) -> None:
        if self._recording is not None and not self._in_backward:
            self._recording.skip_reason = "its forward computes outside PyTorch"

    def note_operator(self, operator: Any, args: Any, kwargs: Any) -> list[Slot] | None:
        """Record an operator that is about to run, and return the list that `note_results` must fill."""
        recording = self._recording
        if recording is None or recording.skip_reason:
            return None
        if getattr(operator, "namespace", "") != "aten":
            recording.skip_reason = f"its forward calls {operator}"
        elif torch.Tag.nondeterministic_seeded in operator.tags:
            recording.skip_reason = "its forward draws random numbers"
        elif operator is torch.ops.aten._local_scalar_dense.default and args[0].is_floating_point():
            recording.skip_reason = "it computes with Python numbers"  # A backward may still branch on a test.
        elif torch.is_grad_enabled() or len(recording.operators) >= MAX_OPERATORS:
            recording.skip_reason = "its forward runs a solver or builds a graph of its own"
        else:
            results: list[Slot] = []
            recording.operators.append((record_call(operator, args, kwargs, self._input_slot), results))
            return results
        return None

    def note_results(self, slots: list[Slot], results: list[Tensor]) -> None:
        slots.extend(map(self._slot, results))

    def _copies(self, recording: FunctionRecording, gradients: tuple[Tensor | None, ...]) -> list[Tensor | None]:
        return [None if g is None else self._copy(recording, g) for g in gradients]

    def _enter(self, frame: FrameType) -> None:
        info = inspect.getargvalues(frame)
        args = [*map(info.locals.get, info.args), *info.locals.get(info.varargs or "", ())]
        context = args[0] if args and isinstance(args[0], torch.autograd.function.FunctionCtx) else None
        function = getattr(context, "_forward_cls", None) or self._function_of(frame.f_code)
        tensors = [value for value in args if isinstance(value, Tensor)]
        self._frame, self._own_number = frame, values.next_sequence_number() - 1
        self.current = call = CustomCall(
            function.__name__,
            user_site(frame.f_back),
            replicas.latest_number(),
            checkpoint="checkpoint" in function.__name__.lower(),
            any_input_requires_grad=any(tensor.requires_grad for tensor in tensors),
            backward_at=definition(function.backward),
        )
        if not call.checkpoint and authors[frame.f_code.co_filename] is not Author.PLATFORM:
            self._on_extension(call, tensors)
        if call.backward_at is not None:
            lines = inspect.unwrap(function.backward).__code__.co_lines()
            call.returns_at = Site(call.backward_at.file, max(line or 0 for _, _, line in lines))
        repeat = any((c.name, c.site) == (call.name, call.site) for c in self.recordings)
        if call.backward_at is not None and call.any_input_requires_grad and not repeat:
            self._recording = self.recordings[call] = FunctionRecording(call)
            self._recording.arguments = [self._input_slot(t) if t.requires_grad else None for t in tensors]
            self._recording.unread = {tensor._cdata for tensor in tensors}
            self._recording.numbers = [value for value in args if type(value) is float]

    def _input_slot(self, tensor: Tensor) -> Slot:
        recording, known = self._recording, tensor._cdata in self._slots
        slot = self._slot(tensor)
        if recording is not None:
            recording.unread.discard(tensor._cdata)
            if not known and (copy := self._copy(recording, tensor)) is not None:
                recording.given[slot] = copy
        return slot

    def _slot(self, tensor: Tensor) -> Slot:
        if self._recording is None or not self._afford(self._recording, tensor):
            self._slots.clear()
            return Slot(-1)
        return self._slots.setdefault(tensor._cdata, (Slot(len(self._slots)), tensor))[0]

    def _copy(self, recording: FunctionRecording, tensor: Tensor) -> Tensor | None:
        with values.unobserved():
            return tensor.detach().clone() if self._afford(recording, tensor) else None

    def _afford(self, recording: FunctionRecording, tensor: Tensor) -> bool:
        """Count the tensor against the budget, and return whether the recording can go on."""
        if not recording.skip_reason and not values.has_plain_storage(tensor):
            recording.skip_reason = "it uses tensors that cannot be copied safely"
        if not recording.skip_reason:
            self._bytes[self._in_backward] += tensor.numel() * tensor.element_size()
            if self._bytes[self._in_backward] > MAX_BYTES:
                recording.skip_reason = f"its tensors exceed {MAX_BYTES >> 20} MB"
        return not recording.skip_reason
