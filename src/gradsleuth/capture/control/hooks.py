"""Callbacks that need live tensors or an exact moment in the loop, which a fact on the event bus cannot give."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gradsleuth.capture.core.patches import Enter, Leave
from gradsleuth.capture.tape.function_calls import FunctionInvocation
from gradsleuth.capture.tape.recorder import Inspector
from gradsleuth.facts.data.batches import Batch
from gradsleuth.facts.subjects import Optimizer, Site


class LoopHooks:
    """Hooks on steps and updates do not run on the fast path, so their owner also adds to `StepClock.wake_ups`."""

    def __init__(self) -> None:
        self.before_step: list[Callable[[], None]] = []
        """These run before it is decided whether to measure a step. They may raise `SystemExit` to end the training."""
        self.before_pass: list[Callable[[Site | None, Sequence[Any]], None]] = []
        """These get the line and the root tensors of an outermost backward pass."""
        self.after_pass: list[Callable[[], None]] = []
        """These run after the rules have received a backward pass, and before the next tape opens."""
        self.before_update: list[Callable[[Any], None]] = []
        """These get every optimizer that begins a step, also one that steps inside another's step."""
        self.around_update: list[Callable[[Site | None, bool], None]] = []
        """These get the line of an optimizer's step, with False before the step and True after it."""
        self.inspectors: list[Inspector] = []
        """These see each operator on a tape, with its real arguments."""
        self.on_every_operator: Callable[..., Leave | None] | None = None
        """This inspector also sees evaluations, and the operators beyond a tape's cap."""
        self.on_function: Callable[[FunctionInvocation], Leave | None] | None = None
        """This sees each call of a custom `autograd.Function` while a tape is open."""
        self.wants_update: Callable[[Optimizer], bool] = lambda _: False
        """This returns whether the inspectors are to see the step that an optimizer is beginning."""
        self.on_module_call: Enter = lambda args, kwargs: None
        self.on_model_call: list[Callable[[Batch, Any, list[Any], dict[str, Any]], None]] = []
        """These get each published batch, with the module that is about to be called and its arguments."""
        self.after_model_call: list[Callable[[Batch, object], None]] = []
        """These get each published batch again, with what the module has returned."""
        self.on_compiled_call: Callable[[], None] | None = None
        self.on_grad_off: Enter = lambda args, kwargs: None
        """This runs when the program switches gradients off, which may begin an evaluation."""

    def on_model_result(self, batch: Batch, result: object) -> None:
        for hook in self.after_model_call:
            hook(batch, result)
