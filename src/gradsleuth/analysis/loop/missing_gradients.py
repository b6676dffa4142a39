"""Find parameters that shape the loss and get no gradient from it, with the cut that is to blame."""

from dataclasses import dataclass

from gradsleuth._weak import WeakKeyDictionary
from gradsleuth.analysis.graph import paths
from gradsleuth.analysis.graph.flow import Cut, CutKind, Flow, union
from gradsleuth.analysis.loop.histories import Histories
from gradsleuth.analysis.loop.ledger import GradientsApplied
from gradsleuth.facts.base import Fact, on
from gradsleuth.facts.subjects import Optimizer, Parameter, Site

MIN_MISSED_UPDATES = 3  # A branch that is skipped now and then does not miss this many updates in a row from the start.


@dataclass(frozen=True)
class Blame:
    """The cut that keeps a loss's gradient from some parameters."""

    cut: Cut
    backward_at: Site | None
    loss_is_dead: bool
    """The loss reaches no trained parameter at all."""
    feeds_a_layer: bool
    """The value after the cut goes on into a trained layer, as features do, so it is not merely a target."""
    is_target: bool = False
    """The value after the cut meets the trained network only where the two are compared."""


@dataclass(slots=True)
class GradientMissing(Fact):
    """Parameters that shape the loss got no gradient for several updates, because of one cut."""

    blame: Blame
    optimizer: Optimizer
    parameters: list[Parameter]
    updates: int
    whole_optimizer: bool
    """The optimizer got no gradient for any parameter."""


@dataclass(slots=True)
class GradientRestored(Fact):
    """A parameter from an earlier `GradientMissing` has had a gradient, or has moved by other means."""

    cut: Cut


@dataclass
class _Suspect:
    blame: Blame
    updates: int = 0
    announced: bool = False


def find_cuts(flow: Flow, histories: Histories) -> dict[Parameter, Blame]:
    """Return the nearest cut for each parameter that the loss depends on and that its gradient cannot reach."""
    roots, site = flow.tape.roots, flow.tape.site
    live, depends = union(map(flow.live_of, roots)), union(map(flow.depends_of, roots))
    dead = not live
    if dead and not depends:
        return _rebuilt_loss(flow)
    wanted = flow.mask(p for p in flow.parameters(depends & ~live) if dead or not histories.has_had_gradient(p))
    found: dict[Parameter, Blame] = {}
    by_site: dict[tuple[CutKind, Site | None], Blame] = {}
    for cut, hidden in flow.cuts(roots) if wanted else ():
        for parameter in flow.parameters(hidden & wanted) if hidden & wanted else ():
            if (cut.kind, cut.site) not in by_site:
                by_site[cut.kind, cut.site] = Blame(cut, site, dead, _feeds_a_layer(flow, cut), _is_target(flow, cut))
            found.setdefault(parameter, by_site[cut.kind, cut.site])
    return found


def _feeds_a_layer(flow: Flow, cut: Cut) -> bool:
    operators = (flow.operators[index] for index in flow.ahead(cut.index))
    inputs = (paths.base(flow, v) for o in operators if o.grad_enabled for v in o.inputs if flow.live_of(v))
    return any(value.parameter is not None and paths.size(value) > 1 for value in inputs)  # A temperature is no layer.


def _is_target(flow: Flow, cut: Cut) -> bool:
    dead = {cut.index} | flow.ahead(cut.index, stop=lambda operator: bool(flow.live[operator.index]))
    meetings = [o for o in flow.path if o.index not in dead and not dead.isdisjoint(flow.parents[o.index])]
    return bool(meetings) and all(o.name in ("sub", "rsub") or paths.enclosing_loss(o) for o in meetings)


def _rebuilt_loss(flow: Flow) -> dict[Parameter, Blame]:
    """Find the cut for a loss that is a new tensor: the last call before it that took model results out of PyTorch."""
    entry = flow.last_entry(flow.feeding)
    escapes = flow.escapes_before(entry) if entry else []
    if entry is None or not escapes:
        return {}
    last = escapes[-1]
    blame = Blame(Cut(CutKind.ESCAPE, last.index, last.name, last.site, entry.site), flow.tape.site, True, False)
    return dict.fromkeys(flow.parameters(flow.depends[last.index]), blame)


class MissingGradients:
    def __init__(self, histories: Histories) -> None:
        self._histories = histories
        self._suspects: WeakKeyDictionary[Parameter, _Suspect] = WeakKeyDictionary()

    @on(Flow)
    def on_flow(self, flow: Flow) -> None:
        for parameter, blame in find_cuts(flow, self._histories).items():
            suspect = self._suspects.setdefault(parameter, _Suspect(blame))
            if not suspect.announced:  # The last loss before an update is the one that is meant for it.
                suspect.blame = blame

    @on(GradientsApplied)
    def on_gradients_applied(self, fact: GradientsApplied) -> list[Fact]:
        update, facts = fact.update, list[Fact]()
        groups: dict[tuple[CutKind, Site | None], list[Parameter]] = {}
        # This rank's part of a gradient says little about the rest, so for a shard the graph decides.
        reached = {p for origin in fact.passes for p in origin.reached if p.sharded}
        for held, parameter in ((whole, each) for whole in fact.gradients for each in whole.as_written()):
            suspect, gradient = self._suspects.get(parameter), fact.gradients[held]
            if suspect is None:
                continue
            has_gradient = parameter is held and (not gradient.empty or gradient.lost)
            if has_gradient or parameter in reached or update.before.moved.get(held):
                del self._suspects[parameter]
                facts += [GradientRestored(suspect.blame.cut)] if suspect.announced else []
            elif update.changes[held].trainable and fact.passes:
                suspect.updates += 1
                if suspect.updates >= MIN_MISSED_UPDATES:
                    groups.setdefault((suspect.blame.cut.kind, suspect.blame.cut.site), []).append(parameter)
        everything = all(gradient.empty for gradient in fact.gradients.values()) and reached.isdisjoint(fact.gradients)
        for parameters in groups.values():
            suspects = [self._suspects[parameter] for parameter in parameters]
            first = suspects[0]
            if not all(suspect.announced for suspect in suspects):
                facts.append(GradientMissing(first.blame, update.optimizer, parameters, first.updates, everything))
            for suspect in suspects:
                suspect.announced = True
        return facts
