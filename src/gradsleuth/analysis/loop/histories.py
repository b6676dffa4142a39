"""Track what has happened to each parameter over the measured steps of the run."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

from gradsleuth.facts.base import on
from gradsleuth.facts.measurements import FinalSnapshot, MeasuredBackward, MeasuredUpdate, ParameterSnapshot
from gradsleuth.facts.subjects import Parameter, ParameterOrigin


@dataclass
class History:
    passes: int = 0
    """How many measured backward passes gave the parameter a gradient."""
    nonzero: bool = False
    """Whether it has had a gradient that was not all zeros, from a backward pass or assigned by the program."""
    norm: float | None = None
    """Its gradient norm after the latest backward pass that gave it a gradient."""
    updates: int = 0
    """How many measured updates included it while it was trainable and its learning rate was not zero."""
    moved: bool = False
    held: bool = False
    """Whether an optimizer has ever held it."""
    seen_frozen: bool = False
    counted: bool = False
    counted_with_gradient: bool = False
    counted_moved: bool = False
    """The three `counted` flags say which of the totals in `Histories` already include this parameter."""


class Histories:
    def __init__(self) -> None:
        self.parameters = self.with_gradient = self.moved = 0
        """How many trainable parameter tensors there are, how many had a gradient, and how many of those moved."""
        self._histories: WeakKeyDictionary[Parameter, History] = WeakKeyDictionary()

    def __getitem__(self, parameter: Parameter) -> History:
        history = self._histories.get(parameter)
        if history is None:
            history = self._histories[parameter] = History()
        return history

    def is_untrained(self, parameter: Parameter) -> bool:
        """Return whether the parameter still has the values that its layer's constructor drew."""
        history = self[parameter]
        # A shard may be empty, and FSDP1 lets weight decay move parameters that no backward pass has reached.
        trained = history.passes and (history.moved or not parameter.share) if parameter.sharded else history.moved
        return parameter.origin is ParameterOrigin.INITIALISED and not trained

    def has_had_gradient(self, parameter: Parameter) -> bool:
        """Return whether the parameter has had a nonzero gradient, or may have had one on another rank."""
        return self[parameter].nonzero or (parameter.sharded and self[parameter].passes > 0)

    @on(MeasuredBackward)
    def on_measured_backward(self, fact: MeasuredBackward) -> None:
        self._add_snapshot(fact.before)
        for parameter in fact.written:
            history, gradient = self[parameter], fact.after.gradients.get(parameter)
            history.passes += 1
            history.norm = None if gradient is None else gradient.norm
            self._count(history, parameter.declared and parameter.share > 0)
            for part in parameter.parts:
                self[part].passes += part in fact.reached
        self._add_snapshot(fact.after)

    @on(MeasuredUpdate)
    def on_measured_update(self, fact: MeasuredUpdate) -> None:
        self._add_snapshot(fact.before)
        for parameter, change in fact.changes.items():
            history = self[parameter]
            history.held = True
            history.seen_frozen |= not change.trainable
            history.updates += change.trainable and change.rate != 0
            history.moved |= bool(change.moved)
            self._count(history, change.trainable and parameter.share > 0)
            self._update_totals(history)

    @on(FinalSnapshot)
    def on_final_snapshot(self, fact: FinalSnapshot) -> None:
        for parameter, moved in fact.moved.items():
            self[parameter].moved |= moved
            self._update_totals(self[parameter])

    def _add_snapshot(self, snapshot: ParameterSnapshot) -> None:
        for parameter in snapshot.scope:
            history, gradient = self[parameter], snapshot.gradients.get(parameter)
            history.nonzero |= gradient is not None and gradient.norm != 0 and parameter.share > 0
            history.held |= bool(parameter.optimizers)
            history.moved |= snapshot.moved.get(parameter, False)
            self._update_totals(history)

    def _count(self, history: History, trainable: bool) -> None:
        if trainable and not history.counted:
            history.counted = True
            self.parameters += 1

    def _update_totals(self, history: History) -> None:
        if history.counted and history.nonzero and not history.counted_with_gradient:
            history.counted_with_gradient = True
            self.with_gradient += 1
        if history.counted_with_gradient and history.moved and not history.counted_moved:
            history.counted_moved = True
            self.moved += 1
