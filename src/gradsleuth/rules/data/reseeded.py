"""A random generator is given the same seed again and again while one model trains.

Every epoch or step then gets the same shuffle, augmentation, noise and dropout masks. The rule does not report a seed
that changes, a seed that is set for each new run, a seed inside `fork_rng()`, or a fixed projection that is made
again from its own generator. If the global generator is seeded only to make such a projection, the finding is a note.

Bad:

    for step in range(40):
        torch.manual_seed(0)
        chosen = torch.randint(640, (16,))
        train_on(inputs[chosen], labels[chosen])

Good:

    for step in range(40):
        torch.manual_seed(step)
        chosen = torch.randint(640, (16,))
        train_on(inputs[chosen], labels[chosen])
"""

import math
from dataclasses import dataclass

from gradsleuth.analysis.graph import paths
from gradsleuth.analysis.graph.flow import LAYERS, Flow
from gradsleuth.facts.data.batches import Reseeded
from gradsleuth.facts.loop import OptimizerBuilt, StateLoaded, Update, WeightsLoaded
from gradsleuth.facts.tape import Operator
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Component, FrameworkSetting, Related, Rule, Severity, Site, on

# One generator state must be seen this many times, with an update in between, because two forward passes of one step
# may share their masks on purpose.
REPEATS = 3


@dataclass
class _Repeat:
    state: int | None = None
    updates: int = -1
    count: int = 0

    def add(self, state: int, updates: int) -> bool:
        """Count one occurrence of a generator state, and return whether the count has just reached `REPEATS`."""
        if updates == self.updates:
            return False
        self.count = self.count + 1 if state == self.state else 1
        self.state, self.updates = state, updates
        return self.count == REPEATS


class Reseeding(Rule):
    name = "data/reseeded"
    counts_epochs = True
    examines = "recorded step"
    requires = (Component.LOADERS,)
    uses = (Component.SEEDS,)
    framework_settings = (FrameworkSetting.TRAINING_DATA,)
    explains = ("data/repeated-batch",)
    needs_updates = REPEATS
    needs_tapes = REPEATS

    def start(self) -> None:
        self._repeats: BoundedDict[tuple[Site | None, str], _Repeat] = BoundedDict(_Repeat)
        self._only_projections = False
        """Whether the latest tape drew random numbers, and only to make projections."""

    @on(OptimizerBuilt, StateLoaded, WeightsLoaded)
    def on_new_run(self, fact: OptimizerBuilt | StateLoaded | WeightsLoaded) -> None:
        self._repeats.clear()

    @on(Update)
    def on_update(self, fact: Update) -> None:
        if fact.optimizer.kind == "LBFGS":  # Its line search needs the same loss on each call.
            self._repeats.clear()

    @on(Reseeded)
    def on_reseeded(self, fact: Reseeded) -> None:
        repeat = self._repeats[fact.site, fact.library]
        if fact.drawn_for_training and repeat.add(fact.state, self.run.updates) and not self._reported:
            message = f"{fact.library}'s generator is seeded with {fact.seed} again and again, so its draws repeat"
            callers = [(site, "called from here") for site in fact.callers[:1]]
            self._report(fact.site, message, callers, harmless=self._only_projections and fact.library == "torch")

    @on(Flow)
    def on_flow(self, flow: Flow) -> None:
        """Look for repeated draws, because the seeding of the program's own `Generator` cannot be observed."""
        calls = paths.training_calls(flow)
        input_shape = calls[0].inputs[0].shape if calls and calls[0].inputs else ()
        projections = {o.index: _is_projection(flow, o) for o in flow.forward if o.draw is not None}
        self._only_projections = bool(projections) and all(projections.values())
        self.examined()
        others = (o for o in reversed(flow.path) if o.draw is not None and not projections[o.index])
        draws = (o for o in others if _is_per_sample(o, input_shape))
        for key, operator in {(o.site, o.name): o for o in draws}.items():
            if self._repeats[key].add(operator.draw or 0, self.run.updates) and not self._reported:
                message = f"{wording.operator(operator.name)} draws the same numbers on every step"
                self._report(operator.site, message, [(calls[0].site, "the model is called here")])

    def _report(self, site: Site | None, message: str, related: Related, *, harmless: bool = False) -> None:
        self.report(
            Severity.NOTE if harmless else Severity.WARNING,
            message,
            at=site,
            fix="seed once before the loop; for draws that must repeat, use a separate generator or fork_rng()",
            related=related,
            details=[f"training drew from the same generator state {REPEATS} times, up to step {self.run.step}"],
            evidence={"repeats": REPEATS},
        )


def _is_projection(flow: Flow, draw: Operator) -> bool:
    """Return whether a draw, once scaled or reshaped, is used only as the weights of a matrix product."""
    made, products = [draw], []
    for operator in made:
        for reader in flow.readers[operator.index]:
            if reader.name in LAYERS:
                weights = reader.inputs[1 if reader.name in ("convolution", "linear") else -1]
                products.append(operator.index in flow.producers(weights))
            elif sum(paths.size(value) > 1 for value in reader.inputs) > 1:
                return False
            elif reader not in made:
                made.append(reader)
    return bool(products) and all(products)


def _is_per_sample(operator: Operator, input_shape: tuple[int, ...]) -> bool:
    """Return whether a draw is made for the samples of the batch.

    A fixed random projection is not, and a program may recreate one from its seed to save memory.
    """
    shape = operator.outputs[0].shape
    if not input_shape or operator.name == "randperm":
        return bool(input_shape) and shape[0] not in (*input_shape[1:], math.prod(input_shape[1:]))
    return shape[:1] == input_shape[:1] and (shape == input_shape or shape[0] not in input_shape[1:])
