"""What has happened to each parameter over the measured steps of the run."""

from __future__ import annotations

from dataclasses import dataclass
from weakref import WeakKeyDictionary

from gradsleuth.facts.base import on
from gradsleuth.facts.measurements import FinalSnapshot, MeasuredBackward, MeasuredUpdate, ParameterSnapshot
from gradsleuth.facts.subjects import Parameter, ParameterOrigin


@dataclass
class History:
    passes: int = 0
    """That gave it a gradient."""
    nonzero: bool = False
    """It has had a gradient that was not all zeros, from a pass or from the program."""
    norm: float | None = None
    """After the latest pass that gave it a gradient."""
    updates: int = 0
    """Steps of an optimizer that held it as trainable, at a rate other than zero."""
    moved: bool = False
    held: bool = False
    seen_frozen: bool = False
    counted: bool = False
    counted_with_gradient: bool = False
    counted_moved: bool = False


class Histories:
    def __init__(self) -> None:
        self.parameters = self.with_gradient = self.moved = 0
        self._histories: WeakKeyDictionary[Parameter, History] = WeakKeyDictionary()

    def __getitem__(self, parameter: Parameter) -> History:
        history = self._histories.get(parameter)
        if history is None:
            history = self._histories[parameter] = History()
        return history

    def is_untrained(self, parameter: Parameter) -> bool:
        """It still has the values that its layer's constructor drew."""
        history = self[parameter]
        # A shard may be empty, and FSDP1 lets weight decay move what no pass has reached.
        trained = history.passes and (history.moved or not parameter.share) if parameter.sharded else history.moved
        return parameter.origin is ParameterOrigin.INITIALISED and not trained

    def is_fed(self, parameter: Parameter) -> bool:
        """It has had a gradient that was not all zeros, or may have had one on another rank."""
        return self[parameter].nonzero or (parameter.sharded and self[parameter].passes > 0)

    @on(MeasuredBackward)
    def backward(self, fact: MeasuredBackward) -> None:
        self._note(fact.before)
        for parameter in fact.written:
            history, gradient = self[parameter], fact.after.gradients.get(parameter)
            history.passes += 1
            history.norm = None if gradient is None else gradient.norm
            history.counted = self._count(history, parameter.declared and parameter.share > 0)
            for part in parameter.parts:
                self[part].passes += part in fact.reached
        self._note(fact.after)

    @on(MeasuredUpdate)
    def update(self, fact: MeasuredUpdate) -> None:
        self._note(fact.before)
        for parameter, change in fact.changes.items():
            history = self[parameter]
            history.held = True
            history.seen_frozen |= not change.trainable
            history.updates += change.trainable and change.rate != 0
            history.moved |= bool(change.moved)
            history.counted = self._count(history, change.trainable and parameter.share > 0)
            self._tally(history)

    @on(FinalSnapshot)
    def last_look(self, fact: FinalSnapshot) -> None:
        for parameter, moved in fact.moved.items():
            self[parameter].moved |= moved
            self._tally(self[parameter])

    def _note(self, look: ParameterSnapshot) -> None:
        for parameter in look.scope:
            history, gradient = self[parameter], look.gradients.get(parameter)
            history.nonzero |= gradient is not None and gradient.norm != 0 and parameter.share > 0
            history.held |= bool(parameter.optimizers)
            history.moved |= look.moved.get(parameter, False)
            self._tally(history)

    def _count(self, history: History, counts: bool) -> bool:
        self.parameters += counts and not history.counted
        return counts or history.counted

    def _tally(self, history: History) -> None:
        if history.counted and history.nonzero and not history.counted_with_gradient:
            history.counted_with_gradient = True
            self.with_gradient += 1
        if history.counted_with_gradient and history.moved and not history.counted_moved:
            history.counted_moved = True
            self.moved += 1
