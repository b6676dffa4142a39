"""What the rules about cuts share. A cut is an operator that passes values on and no gradient back."""

from gradsleuth.analysis.graph import terms
from gradsleuth.analysis.graph.flow import Cut, Flow
from gradsleuth.analysis.loop.missing_gradients import MIN_MISSED_UPDATES, GradientRestored
from gradsleuth.facts.tape import Value
from gradsleuth.rules import wording
from gradsleuth.rules.base import PlotKind, Rule, Site, on


class MissingGradientRule(Rule):
    """A rule that reports some kind of `GradientMissing` at the cut, until the parameters get a gradient again."""

    examines = "backward pass"
    plots = (PlotKind.GRADIENTS,)
    needs_tapes = 1
    needs_updates = MIN_MISSED_UPDATES

    @on(Flow)
    def count(self, flow: Flow) -> None:
        self.examined(count=bool(flow.tape.roots))

    @on(GradientRestored)
    def on_gradient_restored(self, fact: GradientRestored) -> None:
        self.withdraw(fact.cut.site)


def scalar_loss(rule: Rule, flow: Flow) -> Value | None:
    """Return the loss of a tape and count it as examined, or decline the tape if it has no one loss to split."""
    roots, site = flow.tape.roots, flow.tape.site
    if len(roots) == 1 and terms.is_scalar(roots[0]):
        rule.examined(site)
        return roots[0]
    rule.decline(
        f"backward() on {wording.line(site)} does not start from one scalar that can be split into terms", site
    )
    return None


def use_of(cut: Cut) -> tuple[Site | None, str]:
    return cut.used_at, "the values are used here without a graph"
