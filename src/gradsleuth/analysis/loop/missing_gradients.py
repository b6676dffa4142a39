"""Find parameters that shape the loss and get no gradient from it, with the cut that is to blame."""

from __future__ import annotations

from dataclasses import dataclass
from weakref import WeakKeyDictionary

from gradsleuth.analysis.graph.flow import ESCAPES, Cut, CutKind, Flow
from gradsleuth.analysis.loop.histories import Histories
from gradsleuth.analysis.loop.ledger import GradientsApplied
from gradsleuth.facts.base import Fact, on
from gradsleuth.facts.subjects import Optimizer, Parameter, Site

UPDATES = 3  # A branch that is skipped now and then does not miss this many in a row from the start.


@dataclass(frozen=True)
class Blame:
    cut: Cut
    backward_at: Site | None
    loss_is_dead: bool
    """The loss reaches no trained parameter at all."""
    feeds_a_layer: bool
    """What was cut goes on into other parameters, as features do, and is no mere target."""


@dataclass(slots=True)
class GradientMissing(Fact):
    blame: Blame
    optimizer: Optimizer
    parameters: list[Parameter]
    updates: int
    everything: bool
    """The optimizer got no gradient for any parameter."""


@dataclass(slots=True)
class GradientRestored(Fact):
    """Parameters that were called starved have had a gradient, or have moved by other means."""

    cut: Cut


@dataclass
class _Hunger:
    blame: Blame
    updates: int = 0
    announced: bool = False


def blames(flow: Flow, histories: Histories) -> dict[Parameter, Blame]:
    """For each parameter that the loss is computed from and cannot reach, the cut nearest to it."""
    roots, site = flow.tape.roots, flow.tape.site
    live = depends = 0
    for root in roots:
        live, depends = live | flow.live_of(root), depends | flow.depends_of(root)
    dead = not live
    wanted = flow.mask(p for p in flow.parameters(depends & ~live) if dead or not histories.is_fed(p))
    if dead and not depends:
        return _rebuilt_loss(flow)
    found: dict[Parameter, Blame] = {}
    by_site: dict[tuple[CutKind, Site | None], Blame] = {}
    for cut, hidden in flow.cuts(roots) if wanted else ():
        if hidden & wanted:
            blame = by_site.get((cut.kind, cut.site))
            if blame is None:
                blame = by_site[cut.kind, cut.site] = Blame(cut, site, dead, _feeds_a_layer(flow, cut))
            for parameter in flow.parameters(hidden & wanted):
                found.setdefault(parameter, blame)
    return found


def _feeds_a_layer(flow: Flow, cut: Cut) -> bool:
    operators = (flow.operators[index] for index in flow.ahead(cut.index))
    return any(o.grad_enabled and v.parameter and flow.live_of(v) for o in operators for v in o.inputs)


def _rebuilt_loss(flow: Flow) -> dict[Parameter, Blame]:
    """The loss is a new tensor. It came from the model if the model's results left PyTorch before it."""
    entries = [index for index in flow.feeding if flow.operators[index].name == "lift_fresh"]
    if not entries:
        return {}
    entry = flow.operators[max(entries)]
    escapes = [o for o in flow.operators[: entry.index] if o.name in ESCAPES and flow.depends.get(o.index)]
    if not escapes:
        return {}
    last = escapes[-1]
    blame = Blame(Cut(CutKind.ESCAPE, last.index, last.name, last.site, entry.site), flow.tape.site, True, False)
    return dict.fromkeys(flow.parameters(flow.depends[last.index]), blame)


class MissingGradients:
    def __init__(self, histories: Histories) -> None:
        self._histories = histories
        self._hungry: WeakKeyDictionary[Parameter, _Hunger] = WeakKeyDictionary()

    @on(Flow)
    def taped(self, flow: Flow) -> None:
        for parameter, blame in blames(flow, self._histories).items():
            hunger = self._hungry.setdefault(parameter, _Hunger(blame))
            if not hunger.announced:  # The loss nearest before the step is the one meant for it.
                hunger.blame = blame

    @on(GradientsApplied)
    def spent(self, fact: GradientsApplied) -> list[Fact]:
        update, news = fact.update, list[Fact]()
        groups: dict[tuple[CutKind, Site | None], list[Parameter]] = {}
        # This rank's part of a gradient says little about the rest, so for a shard the graph decides.
        reached = {p for origin in fact.passes for p in origin.reached if p.sharded}
        for held, parameter in ((whole, each) for whole in fact.contents for each in whole.as_written()):
            hunger, content = self._hungry.get(parameter), fact.contents[held]
            if hunger is None:
                continue
            fed = parameter is held and (not content.empty or content.lost)
            if fed or parameter in reached or update.before.moved.get(held):
                del self._hungry[parameter]
                news += [GradientRestored(hunger.blame.cut)] if hunger.announced else []
            elif update.changes[held].trainable and fact.passes:
                hunger.updates += 1
                if hunger.updates >= UPDATES:
                    groups.setdefault((hunger.blame.cut.kind, hunger.blame.cut.site), []).append(parameter)
        everything = all(content.empty for content in fact.contents.values()) and reached.isdisjoint(fact.contents)
        for parameters in groups.values():
            hungers = [self._hungry[parameter] for parameter in parameters]
            if not all(hunger.announced for hunger in hungers):
                news.append(
                    GradientMissing(hungers[0].blame, update.optimizer, parameters, hungers[0].updates, everything)
                )
            for hunger in hungers:
                hunger.announced = True
        return news
