"""The gradient shrinks layer by layer, until the first layers do not learn.

Saturating activations and small initial weights each shrink the gradient by a factor at every layer. This is
reported only where it has an effect: the first layers hardly move, or the loss has not fallen by the end of the
run.

Bad:

    blocks = [layer for _ in range(12) for layer in (nn.Linear(8, 8), nn.Sigmoid())]
    model = nn.Sequential(*blocks, nn.Linear(8, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches:
        train_on(x, y)

Good:

    blocks = [layer for _ in range(12) for layer in (nn.Linear(8, 8), nn.LayerNorm(8), nn.Tanh())]
    model = nn.Sequential(*blocks, nn.Linear(8, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches:
        train_on(x, y)
"""

from dataclasses import dataclass, field

from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.analysis.loop import depth
from gradsleuth.analysis.loop.depth import LayerGradient
from gradsleuth.analysis.loop.ledger import GradientsApplied
from gradsleuth.facts.loop import End, Ending
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, FrameworkSetting, Optimizer, PlotKind, Rule, Severity, Site, on

# A layer is faint below this fraction of the largest gradient norm. Healthy ones stay above about 1e-3.
FAINT_RATIO = 1e-4
# A layer is still if an update moves it by less than this fraction of its size: a million updates would not rewrite it.
STILL_STEP = 1e-6
# A still layer must also move less than this fraction of what the strongest does, to rule out a low learning rate.
STILL_RATIO = 1e-3
UPDATES = 8  # Updates needed for a report. A zero-initialised output layer blocks the gradient for the first few.
MIN_LAYERS = 4  # A gradual fall needs a faint layer, a strong one, and two between them.
STALLED_RATIO = 0.9  # The loss has stalled if it ends above this fraction of its first value.
STALLED_UPDATES = 100  # This many updates are enough for a loss to show that it can fall.


@dataclass
class _Streak:
    """The numbers of consecutive updates in which an optimizer's first layers were faint, and were still."""

    faint: int = 0
    still: int = 0
    layers: list[LayerGradient] = field(default_factory=list)
    reported_at: Site | None = None


class Vanishing(Rule):
    name = "gradient/vanishing"
    examines = "optimizer step"
    if_absent = "no optimizer trains enough layers for a gradient to fade over them"
    plots = (PlotKind.GRADIENTS,)
    framework_settings = (FrameworkSetting.LOSS,)
    explains = ("update/lost-to-rounding", "update/not-applied")
    needs_updates = UPDATES

    def start(self) -> None:
        self._streaks: BoundedDict[Optimizer, _Streak] = BoundedDict(_Streak)
        self._shrinking_activation: tuple[str, Site | None] | None = None

    @on(Flow)
    def on_flow(self, flow: Flow) -> None:
        activations = [n for n in flow.tape.nodes if n.name.startswith(("Sigmoid", "Tanh")) and n.incoming]
        shrinking = [node for node in activations if node.outgoing and node.outgoing[0] < (node.incoming or 0) / 2]
        if shrinking:
            self._shrinking_activation = (shrinking[0].name.partition("Backward")[0].lower(), shrinking[0].site)

    @on(GradientsApplied)
    def on_gradients_applied(self, fact: GradientsApplied) -> None:
        layers, streak = depth.profile(fact), self._streaks[fact.update.optimizer]
        built_at = fact.update.optimizer.built_at
        if len(layers) < MIN_LAYERS:
            weights = [each for each, change in fact.update.changes.items() if change.trainable and len(each.shape) > 1]
            if len(weights) >= MIN_LAYERS and (not layers or any(each.sharded for each in weights)):
                self.decline("too few layers had a finite, nonzero gradient that could be compared", built_at)
            if not layers:
                return
        faint = _faint_layers(layers)
        warming_up = self.run.rate_is_rising(fact.update.optimizer)
        if faint and not warming_up and streak.faint + 1 < UPDATES:
            self.decline(f"faint gradients were measured on fewer than {UPDATES} optimizer steps in a row", built_at)
        elif faint and warming_up:
            self.decline("the first layers have faint gradients, but were measured only during the warm-up", built_at)
        elif len(layers) >= MIN_LAYERS:
            self.examined(built_at)
        if not faint or warming_up:
            if streak.reported_at is not None:
                self.withdraw(streak.reported_at)
            self._streaks[fact.update.optimizer] = _Streak()
            return
        strongest = max(layers, key=lambda layer: layer.norm)
        still = faint[0].relative_step < min(STILL_STEP, strongest.relative_step * STILL_RATIO)
        streak.faint, streak.still, streak.layers = streak.faint + 1, streak.still + 1 if still else 0, layers
        if streak.still == UPDATES:
            self._report(streak, f"an update moves that layer by {wording.figure(faint[0].relative_step)} of its size")

    @on(End)
    def on_end(self, fact: End) -> None:
        span = self.run.loss_span()
        if fact.ending is not Ending.COMPLETED or span is None or not 0 < STALLED_RATIO * span[0] < span[1]:
            return
        for optimizer, streak in self._streaks.items():
            if streak.faint >= UPDATES and streak.reported_at is None and optimizer.updates >= STALLED_UPDATES:
                self._report(streak, f"the loss went from {wording.figure(span[0])} to {wording.figure(span[1])}")

    def _report(self, streak: _Streak, effect: str) -> None:
        faint, strongest = _faint_layers(streak.layers), max(streak.layers, key=lambda layer: layer.norm)
        first, start = faint[0], faint[-1].parameter
        activation, activation_at = self._shrinking_activation or ("", None)
        streak.reported_at = start.made_at or activation_at or start.optimizers[0].built_at
        self.report(
            Severity.WARNING,
            f"gradients vanish from {start.layer or start.name} back to the input, "
            f"over {len(faint)} of {len(streak.layers)} layers",
            at=streak.reported_at,
            fix=f"replace {activation} with ReLU or GELU, or add normalisation or residual connections"
            if activation
            else "use a variance-preserving initialisation, normalisation or residual connections",
            related=[
                (activation_at, f"{activation} shrinks the gradients here"),
                (first.parameter.made_at, "the first layer is created here"),
            ],
            parameters=[layer.parameter for layer in faint],
            details=[
                f"gradient norm {wording.figure(strongest.norm)} at {strongest.parameter.name}, and "
                f"{wording.figure(first.norm)} at {first.parameter.name}; {effect}"
            ],
            evidence={"first_norm": first.norm, "largest_norm": strongest.norm, "layers": len(faint)},
        )


def _faint_layers(layers: list[LayerGradient]) -> list[LayerGradient]:
    """Return the faint layers nearest the input, if the norms fall gradually, not at one gate or small weight."""
    largest = max(layer.norm for layer in layers)
    count = next(index for index, layer in enumerate(layers) if layer.norm > FAINT_RATIO * largest)
    between = [layer for layer in layers if layers[0].norm * 3 < layer.norm < largest / 3]
    return layers[:count] if len(between) >= MIN_LAYERS - 2 else []
