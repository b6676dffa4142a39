"""The loss grows from step to step until some operator overflows.

That operator is not at fault: the updates are too large for the scale of the data. The finding is only a note if the
program raises the learning rate geometrically in order to find its limit.

Bad:

    model = nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(200):
        optimizer.zero_grad()
        x = batches[step % 40][0] * (1 if step < 150 else 1e12)
        (model(x) - x).square().mean().backward()
        optimizer.step()

Good:

    model = nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(200):
        optimizer.zero_grad()
        x = batches[step % 40][0]
        (model(x) - x).square().mean().backward()
        optimizer.step()
"""

import math

from gradsleuth.analysis.numerics.non_finite import NonFiniteEvent
from gradsleuth.analysis.numerics.tape_origin import NonFiniteOrigin, OriginKind
from gradsleuth.facts.loop import Update
from gradsleuth.rules import wording
from gradsleuth.rules.base import FrameworkSetting, on
from gradsleuth.rules.numerics.origins import Explanation, OriginRule

SWEEP_UPDATES = 5  # This many geometric raises of the learning rate in a row are a search, and never a warm-up.


class LossDiverges(OriginRule):
    name = "numerics/divergence"
    uses = ()
    framework_settings = (FrameworkSetting.LEARNING_RATE,)
    origin_kinds = (OriginKind.DIVERGENCE,)

    def start(self) -> None:
        super().start()
        self._rates = (0.0, 0.0)
        self._raises = 0
        """The number of updates in a row on which the learning rate has grown by the same factor."""

    @on(Update)
    def on_update(self, fact: Update) -> None:
        (older, old), new = self._rates, max(fact.rates, default=0.0)
        steady = new > old > 0 and math.isclose(new * older, old * old, rel_tol=1e-6)
        self._rates, self._raises = (old, new), self._raises + 1 if steady else 0

    def explain(self, event: NonFiniteEvent, origin: NonFiniteOrigin) -> Explanation:
        first, last = event.losses or (None, None)
        name = wording.operator(origin.operator) or ("the loss" if origin.loss_only else "the backward pass")
        return Explanation(
            f"training diverges until {name} overflows on step {origin.step}",
            "lower the learning rate, scale the inputs and targets, or clip the gradients",
            event.optimizer.built_at if event.optimizer is not None else origin.site,
            [f"the loss went from {wording.figure(first)} to {wording.figure(last)} before that"],
            [(origin.site, "the overflow happens here")],
            intended=self._raises >= SWEEP_UPDATES,
        )
