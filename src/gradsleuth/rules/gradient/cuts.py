"""What the rules about cuts share. A cut is an operator that passes values on and no gradient back."""

from gradsleuth.analysis.graph.flow import Cut
from gradsleuth.analysis.loop.missing_gradients import MIN_MISSED_UPDATES, GradientRestored
from gradsleuth.rules.base import PlotKind, Rule, Site, on


class MissingGradientRule(Rule):
    """A rule that reports some kind of `GradientMissing` at the cut, until the parameters get a gradient again."""

    plots = (PlotKind.GRADIENTS,)
    needs_tapes = 1
    needs_updates = MIN_MISSED_UPDATES

    @on(GradientRestored)
    def on_gradient_restored(self, fact: GradientRestored) -> None:
        self.withdraw(fact.cut.site)


def use_of(cut: Cut) -> tuple[Site | None, str]:
    return cut.used_at, "the values are used here without a graph"
