"""The base classes of the loop and update rules that need an optimizer, a scheduler or clipping to be in use."""

from gradsleuth.analysis.run import Run
from gradsleuth.rules import wording
from gradsleuth.rules.base import Component, Rule


def updates_by_hand(run: Run) -> bool:
    """Return whether the weights have moved, and no optimizer has stepped."""
    return not run.updates and run.histories.moved > 0


class OptimizerRule(Rule):
    """The fault lies in how an optimizer is built or called, so a program without one cannot have it."""

    def why_not_applicable(self) -> str | None:
        if not self.run.optimizers_seen:
            return "the program has no torch.optim optimizer"
        return "the weights are updated without optimizer.step()" if updates_by_hand(self.run) else None


class UpdateRule(Rule):
    """An update by hand can have the fault too, but the rule sees it only around `optimizer.step()`."""

    def why_not_checked(self) -> str | None:
        if updates_by_hand(self.run) or not self.run.optimizers_seen:
            return "no torch.optim optimizer steps, and this rule cannot follow updates that are made by hand"
        return super().why_not_checked()


class SchedulerRule(Rule):
    def why_not_applicable(self) -> str | None:
        return None if self.run.schedules.all() else "the program has no scheduler from torch.optim.lr_scheduler"


class ClippingRule(Rule):
    requires = (Component.CLIPPING,)

    def why_not_applicable(self) -> str | None:
        return (
            None if self.run.ledger.clips or self.run.compiled else "the program calls no function that clips gradients"
        )

    def why_not_checked(self) -> str | None:
        if self.run.compiled and not self.run.ledger.clips:
            return wording.hidden_by_compilation(self.run.compiled_at)
        return super().why_not_checked()
