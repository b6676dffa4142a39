"""Updates are too small for the weights' dtype, and are rounded away.

bfloat16 keeps about three digits, so a weight of 0.1 ignores any update below 0.0002. The finding is a warning if
most of the model loses its updates, or if any 16-bit tensor never changes at all, as happens to a normalisation
gain of 1.0 under Adam at a learning rate of 0.001. It is a note if a few tensors change but lose half of each update.

Bad:

    model = model.bfloat16()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)
    for x, y in batches:
        train_on(x.bfloat16(), y)

Good:

    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)
    for x, y in batches:
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = loss_fn(model(x), y)
        loss.backward()
        optimizer.step()
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from gradsleuth.facts.measurements import Change, FinalSnapshot, MeasuredBackward, MeasuredUpdate
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, FrameworkSetting, Optimizer, Parameter, PlotKind, Severity, Site, on
from gradsleuth.rules.loop.scope import UpdateRule

UPDATES = 6  # Measured updates that must lose their effect.
LOST_SHARE = 0.75  # Fraction of a tensor's intended update. If less is lost, round-to-nearest makes up for part.
NOTED_SHARE = 0.5  # The same fraction for a note.
WARNING_SHARE = 0.5  # The finding is a warning if the affected tensors hold this fraction of all weights.
MAX_UPDATES = 24  # Updates at the full learning rate. After these, tiny updates mean that training has converged.
FLOAT32_STEP = 2.0**-24  # float32 would also lose an update below this fraction of the weights.
_HALF = ("bfloat16", "float16")


@dataclass
class _State:
    site: Site | None = None
    judged: int = 0
    some_lost: int = 0
    most_lost: int = 0
    """How many updates were judged, and how many in a row were lost for some tensors and for most weights."""
    lost: dict[Parameter, Change] = field(default_factory=dict)
    """The tensors that have lost much of their updates for long enough to be reported."""
    widespread: bool = False
    reached_full_rate: bool = False
    unmoved: dict[Parameter, tuple[int, Change]] = field(default_factory=dict)
    """The 16-bit tensors that have never changed, each with its number of measured updates and the latest of them."""
    moved: set[Parameter] = field(default_factory=set)
    shown: tuple[Severity, int] | None = None


class LostToRounding(UpdateRule):
    name = "update/lost-to-rounding"
    examines = "optimizer step"
    plots = (PlotKind.UPDATES,)
    framework_settings = (FrameworkSetting.PRECISION, FrameworkSetting.LEARNING_RATE)
    needs_updates = UPDATES

    def start(self) -> None:
        self._states: BoundedDict[Optimizer, _State] = BoundedDict(_State)

    def why_not_checked(self) -> str | None:
        if any(state.unmoved for state in self._states.values()):
            return f"some 16-bit weights have not changed yet, which counts only after a warm-up and {UPDATES} updates"
        return super().why_not_checked()

    @on(MeasuredUpdate)
    def on_measured_update(self, fact: MeasuredUpdate) -> None:
        optimizer, state = fact.optimizer, self._states[fact.optimizer]
        rate = max((change.rate or 0.0 for change in fact.changes.values()), default=0.0)
        base_rates = (schedule.scheduler.base_rate or 0 for schedule in self.run.schedules.of(optimizer))
        peak, rising = self.run.peak_rate(optimizer), self.run.rate_is_rising(optimizer)
        full = max([peak, *base_rates])
        state.site = fact.site
        state.reached_full_rate |= peak >= full / 2 and not rising
        self.examined(count=any(change.moved or change.intended for change in fact.changes.values()))
        self._track_unmoved(fact, state)
        if state.judged < MAX_UPDATES and rate >= full / 2 and not rising:
            self._track_losses(fact, state)
        self._judge(optimizer, state)

    @on(MeasuredBackward, FinalSnapshot)
    def on_snapshot(self, fact: MeasuredBackward | FinalSnapshot) -> None:
        """Find the tensors that have changed on the steps that were not measured."""
        moved = fact.moved if isinstance(fact, FinalSnapshot) else fact.before.moved
        for optimizer, state in self._states.items():
            for parameter in [parameter for parameter in state.unmoved if moved.get(parameter)]:
                state.moved.add(parameter)
                del state.unmoved[parameter]
            self._judge(optimizer, state)

    def _track_unmoved(self, fact: MeasuredUpdate, state: _State) -> None:
        for parameter, change in fact.changes.items():
            if parameter.dtype not in _HALF or parameter in state.moved:
                continue
            gradient = fact.before.gradients.get(parameter)
            # An update that the dtype could have held was lost in another way, which `update/not-applied` reports.
            is_rounded = change.intended is None or change.rounded_away > change.ignored
            if change.moved or (parameter in state.unmoved and fact.before.moved.get(parameter)):
                state.moved.add(parameter)
                state.unmoved.pop(parameter, None)
            elif (
                change.moved is False and change.trainable and change.rate and gradient and gradient.norm and is_rounded
            ):
                state.unmoved[parameter] = (state.unmoved.get(parameter, (0,))[0] + 1, change)

    def _track_losses(self, fact: MeasuredUpdate, state: _State) -> None:
        changes = {p: change for p, change in fact.changes.items() if change.intended is not None}
        if not changes:
            return
        state.judged += 1
        lost = {p: change for p, change in changes.items() if change.rounded_away >= LOST_SHARE}
        noted = {p: change for p, change in changes.items() if change.rounded_away >= NOTED_SHARE and p.dtype in _HALF}
        widespread = _elements(lost) >= WARNING_SHARE * _elements(changes) > 0
        state.some_lost = state.some_lost + 1 if noted else 0
        state.most_lost = state.most_lost + 1 if widespread and (noted or state.most_lost + 1 == state.judged) else 0
        if state.most_lost == UPDATES:
            state.lost, state.widespread = {p: change for p, change in lost.items() if p in noted} or lost, True
        elif state.some_lost == UPDATES and not state.widespread:
            state.lost = noted

    def _judge(self, optimizer: Optimizer, state: _State) -> None:
        stuck = {
            p: change for p, (count, change) in state.unmoved.items() if count >= UPDATES and state.reached_full_rate
        }
        # With master weights or Kahan summation, small updates add up until they change the weight.
        hopeless = {p: change for p, change in stuck.items() if not change.may_compensate and _float32_holds(change)}
        lost = state.lost if state.widespread else hopeless or stuck or state.lost
        severity = Severity.WARNING if state.widespread or hopeless else Severity.NOTE
        shown, state.shown = state.shown, (severity, len(lost)) if lost else None
        if state.shown == shown:
            return
        if not lost:
            self.withdraw(optimizer.built_at or state.site)
            return
        example = max(lost, key=lambda parameter: math.prod(parameter.shape))
        change, share = lost[example], _elements(lost) / max(_elements(optimizer.parameters), 1)
        size = f"its weights are about {wording.figure(change.size)}"
        if change.intended is None:
            detail = f"{example.name} has gradients at a learning rate of {wording.figure(change.rate)}, and {size}"
        else:
            detail = f"{example.name} should move by {wording.figure(change.intended)} where {size}"
            detail += f", and {change.rounded_away:.0%} of that is lost"
        self.report(
            severity,
            f"{example.dtype} rounds away the updates of {wording.names(lost)}"
            + (", which never changed" if lost is not state.lost else ""),
            at=optimizer.built_at or state.site,
            fix="keep the weights in float32, and use torch.autocast for speed"
            if example.dtype in _HALF
            else "raise the learning rate, or the scale of the loss",
            related=[(example.cast_at, "the weights are cast here"), (state.site, "the step runs here")],
            parameters=lost,
            details=[detail, f"the affected tensors hold {share:.1%} of the weights"],
            evidence={
                "dtype": example.dtype,
                "lost": change.rounded_away if change.intended else 1.0,
                "share_of_weights": share,
            },
        )


def _elements(parameters: Iterable[Parameter]) -> int:
    return sum(math.prod(parameter.shape) for parameter in parameters)


def _float32_holds(change: Change) -> bool:
    return change.intended is None or change.intended > FLOAT32_STEP * change.size
