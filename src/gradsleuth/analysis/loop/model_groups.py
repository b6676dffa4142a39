"""Tell apart the models of a run that have nothing to do with each other, such as the trials of a search."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from gradsleuth._weak import WeakKeyDictionary
from gradsleuth.facts.base import Fact, on
from gradsleuth.facts.loop import Backward, OptimizerBuilt, SchedulerStep, Update
from gradsleuth.facts.measurements import MeasuredBackward
from gradsleuth.facts.subjects import Optimizer, Parameter, Site

MAX_LINES = 256  # Lines that call backward, whose latest group is remembered.


@dataclass
class NewModel(Fact):
    """Published when an optimizer is built for parameters that no loss has reached, after another model has trained."""


class ModelGroup:
    """The parameters that are linked by sharing a loss or an optimizer. A GAN's two networks are one group."""

    def __init__(self) -> None:
        self.merged_into: ModelGroup | None = None

    def root(self) -> ModelGroup:
        group = self
        while group.merged_into is not None:
            group = group.merged_into
        return group


class ModelGroups:
    def __init__(self) -> None:
        self.count = 0
        self._groups: WeakKeyDictionary[Parameter, ModelGroup] = WeakKeyDictionary()
        self._by_line: dict[Site | None, ModelGroup] = {}
        self._latest: Optimizer | Site | None = None

    def of(self, parameters: Iterable[Parameter]) -> set[ModelGroup]:
        return {self._groups[parameter].root() for parameter in parameters if parameter in self._groups}

    def in_training(self) -> set[ModelGroup]:
        """Return the group of the latest call of the loop, if it is known."""
        if isinstance(self._latest, Optimizer):
            return self.of(self._latest.parameters)
        return {self._by_line[self._latest].root()} if self._latest in self._by_line else set()

    @on(OptimizerBuilt)
    def on_optimizer_built(self, fact: OptimizerBuilt) -> list[Fact]:
        return [NewModel()] if self.count and not self.of(fact.optimizer.parameters) else []

    @on(Backward)
    def on_backward(self, fact: Backward) -> None:
        self._latest = fact.site

    @on(Update)
    def on_update(self, fact: Update) -> None:
        self._latest = fact.optimizer

    @on(SchedulerStep)
    def on_scheduler_step(self, fact: SchedulerStep) -> None:
        self._latest = fact.scheduler.optimizer

    @on(MeasuredBackward)
    def on_measured_backward(self, fact: MeasuredBackward) -> None:
        reached = [parameter for parameter in fact.reached if parameter.declared or parameter.optimizers]
        if not reached:
            return
        groups, group = self.of(reached), None
        if len(groups) != 1 or any(parameter not in self._groups for parameter in reached):
            optimizers = {optimizer for parameter in reached for optimizer in parameter.optimizers}
            reached += [parameter for optimizer in optimizers for parameter in optimizer.parameters]
            groups = self.of(reached)
            self.count += 1 - len(groups)
            group = groups.pop() if groups else ModelGroup()
            for other in groups:
                other.merged_into = group
            self._groups.update(dict.fromkeys(reached, group))
        if fact.site in self._by_line or len(self._by_line) < MAX_LINES:
            self._by_line[fact.site] = group or groups.pop()
