"""Track what has happened to each parameter over the measured steps of the run."""

from dataclasses import dataclass

from gradsleuth._weak import WeakKeyDictionary
from gradsleuth.analysis.loop.ledger import GradientsApplied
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
        return self._histories.get(parameter) or self._histories.setdefault(parameter, History())

    def is_untrained(self, parameter: Parameter) -> bool:
        """Return whether the parameter still has the values that its layer's constructor drew."""
        history = self[parameter]
        # A shard may be empty, and FSDP1 lets weight decay move parameters that no backward pass has reached.
        trained = history.passes and (history.moved or not parameter.share) if parameter.sharded else history.moved
        return parameter.origin is ParameterOrigin.INITIALISED and not trained

    def has_had_gradient(self, parameter: Parameter) -> bool:
        """Return whether the parameter has had a nonzero gradient, or may have had one on another rank."""
        return self[parameter].nonzero or (parameter.sharded and self[parameter].passes > 0)

    def orphans(self, fact: GradientsApplied, *, inputs_too: bool = False) -> list[Parameter]:
        """Return the parameters outside all optimizers that the backward passes just before this update reached.

        A plain tensor counts only if it is a module's attribute, unless `inputs_too` is set.
        """
        passes = (origin for origin in fact.passes if fact.update.optimizer in origin.owners)
        unheld = dict.fromkeys(p for origin in passes for p in origin.reached if not p.optimizers)
        found = [p for p in unheld if (p.declared or p.unregistered or inputs_too) and self.has_had_gradient(p)]
        parts = {part for parameter in found for part in parameter.parts}
        # A shard that is empty on this rank cannot show whether it is updated by hand, so it counts only beside others.
        confirmed = any(self[parameter].nonzero and not self[parameter].moved for parameter in found)
        return [parameter for parameter in found if self[parameter].nonzero or (confirmed and parameter not in parts)]

    @on(MeasuredBackward)
    def on_measured_backward(self, fact: MeasuredBackward) -> None:
        self._add_snapshot(fact.before)
        for parameter in fact.written:
            history, gradient = self[parameter], fact.after.gradients.get(parameter)
            history.passes += 1
            history.norm = None if gradient is None else gradient.norm
            self._update_totals(history, trainable=parameter.declared and parameter.share > 0)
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
            self._update_totals(history, trainable=change.trainable and parameter.share > 0)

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

    def _update_totals(self, history: History, *, trainable: bool = False) -> None:
        if trainable and not history.counted:
            history.counted = True
            self.parameters += 1
        if history.counted and history.nonzero and not history.counted_with_gradient:
            history.counted_with_gradient = True
            self.with_gradient += 1
        if history.counted_with_gradient and history.moved and not history.counted_moved:
            history.counted_moved = True
            self.moved += 1
