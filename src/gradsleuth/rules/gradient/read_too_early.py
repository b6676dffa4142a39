"""A backward hook reads `.grad` before the current backward pass has been added to it.

Module and tensor hooks run before the gradient is stored in the parameter. They see `None`, zeros or the previous
step's values, so healthy gradients look as if they were missing. The fault is in the hook, not in the training.

Bad:

    norms = []
    weight = model[0].weight
    weight.register_hook(lambda _: norms.append(0 if weight.grad is None else weight.grad.norm()))
    for x, y in batches:
        train_on(x, y)

Good:

    norms = []
    weight = model[0].weight
    weight.register_post_accumulate_grad_hook(lambda _: norms.append(weight.grad.norm()))
    for x, y in batches:
        train_on(x, y)
"""

from gradsleuth.facts.measurements import EarlyRead, MeasuredBackward
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, FrameworkSetting, Rule, Severity, Site, on

PASSES = 2  # The second backward pass shows what the hook finds once the loop is under way.
MAX_LISTED = 4  # The finding lists the true norms of at most this many parameters.


class ReadTooEarly(Rule):
    name = "gradient/read-too-early"
    framework_settings = (FrameworkSetting.LOSS,)
    needs_steps = PASSES

    def start(self) -> None:
        self._passes: BoundedDict[Site, int] = BoundedDict(int)

    @on(MeasuredBackward)
    def on_measured_backward(self, fact: MeasuredBackward) -> None:
        by_site: dict[Site, list[EarlyRead]] = {}
        for read in fact.early_reads:
            by_site.setdefault(read.site, []).append(read)
        if not by_site:
            return
        # A hook may read `.grad` on several lines, first to test for None and then to take the norm.
        site = min(by_site)
        reads = {read.parameter: read.norm for each in by_site.values() for read in each}
        self._passes[site] += 1
        if self._passes[site] != PASSES:
            return
        true_norms = {p: fact.after.gradients[p].norm for p in reads if p in fact.after.gradients}
        seen, actual = wording.total_norm(reads.values()), wording.total_norm(true_norms.values())
        found = "None" if all(norm is None for norm in reads.values()) else f"a norm of {wording.figure(seen)}"
        listed = ", ".join(f"{p.name} {wording.figure(norm)}" for p, norm in list(true_norms.items())[:MAX_LISTED])
        self.report(
            Severity.WARNING,
            f"this hook reads .grad of {wording.names(reads)} before backward() has stored it: the hook is at fault",
            at=site,
            fix="read .grad after backward() returns, or in register_post_accumulate_grad_hook()",
            related=[
                *((other, "the hook also reads .grad here") for other in sorted(by_site)[1:2]),
                (fact.site, "the hook runs inside this backward pass"),
            ],
            parameters=reads,
            details=[
                f"the hook found {found}; when backward() returned, the norm was {wording.figure(actual)}",
                *([f"true norms: {listed}"] if listed else []),
            ],
            evidence={"norm_in_hook": seen, "true_norm": actual},
        )
