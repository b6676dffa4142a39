"""Gradients are clipped to a limit of zero or less.

Some frameworks take 0 or -1 for "do not clip". PyTorch does not: a limit of zero zeroes the gradients, and a
negative one reverses them.

Bad:

    for x, y in batches:
        optimizer.zero_grad()
        loss_fn(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0)
        optimizer.step()

Good:

    for x, y in batches:
        optimizer.zero_grad()
        loss_fn(model(x), y).backward()
        optimizer.step()
"""

from gradsleuth.facts.measurements import MeasuredClip
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, FrameworkSetting, Severity, Site, on
from gradsleuth.rules.loop.scope import ClippingRule

CALLS = 3  # Calls in a row. A limit that adapts to the gradients seen so far may start at zero.


class ClipLimit(ClippingRule):
    name = "loop/clip-limit"
    examines = "call of gradient clipping"
    framework_settings = (FrameworkSetting.CLIP_LIMIT,)
    explains = ("loop/cleared-before-step", "loop/clip-without-effect", "loop/missing-step", "gradient/exploding")
    needs_steps = CALLS

    def start(self) -> None:
        self._calls: BoundedDict[Site | None, int] = BoundedDict(int)

    @on(MeasuredClip)
    def on_measured_clip(self, fact: MeasuredClip) -> None:
        norm = wording.total_norm(gradient.norm for gradient in fact.before.gradients.values())
        self.examined()
        self._calls[fact.site] = self._calls[fact.site] + 1 if fact.limit <= 0 < norm else 0
        if self._calls[fact.site] == CALLS:
            self.report(
                Severity.ERROR,
                f"clipping to {fact.limit:g} {'reverses' if fact.limit else 'zeroes'} the gradients",
                at=fact.site,
                fix="skip the call unless the limit is positive",
                parameters=fact.before.gradients,
                details=[f"gradient norm {wording.figure(norm)} before clipping, on the last of {CALLS} calls"],
                evidence={"limit": fact.limit, "gradient_norm": norm},
            )
