"""A backward hook reads `.grad` before the current backward pass has been added to it.

Module and tensor hooks run before the gradient is stored in the parameter. They see `None`, zeros or the previous
step's values, so healthy gradients look as if they were missing. The fault is in the hook, not in the training.

Under gradient accumulation, a hook may be meant to see what the earlier passes have added up to. The finding is a
note if the hook finds gradients that no optimizer has applied yet.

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

PASSES = 3  # Under gradient accumulation, one of this many backward passes finds the gradients of an earlier one.
MAX_LISTED = 4  # The finding lists the true norms of at most this many parameters.


class ReadTooEarly(Rule):
    name = "gradient/read-too-early"
    examines = "backward pass"
    framework_settings = (FrameworkSetting.LOSS,)
    needs_steps = PASSES

    def start(self) -> None:
        self._passes: BoundedDict[Site, int] = BoundedDict(int)
        self._accumulates: BoundedDict[Site, bool] = BoundedDict(bool)

    @on(MeasuredBackward)
    def on_measured_backward(self, fact: MeasuredBackward) -> None:
        self.examined()
        by_site: dict[Site, list[EarlyRead]] = {}
        for read in fact.early_reads:
            by_site.setdefault(read.site, []).append(read)
        if not by_site:
            return
        # A hook may read `.grad` on several lines, first to test for None and then to take the norm.
        site = min(by_site)
        reads = {read.parameter: read.norm for each in by_site.values() for read in each}
        self._passes[site] += 1
        held = self.run.ledger.contributions(parameter for parameter, norm in reads.items() if norm)
        unapplied = any(each.origin.step < fact.step and not each.applied_by for each in held)
        is_news = unapplied and not self._accumulates[site]
        self._accumulates[site] |= is_news
        if self._passes[site] < PASSES or (self._passes[site] > PASSES and not is_news):
            return
        accumulates = self._accumulates[site]
        blame = ", so it sees only what earlier passes have accumulated" if accumulates else ": the hook is at fault"
        true_norms = {p: fact.after.gradients[p].norm for p in reads if p in fact.after.gradients}
        seen, actual = wording.total_norm(reads.values()), wording.total_norm(true_norms.values())
        found = "None" if all(norm is None for norm in reads.values()) else f"a norm of {wording.figure(seen)}"
        listed = ", ".join(f"{p.name} {wording.figure(norm)}" for p, norm in list(true_norms.items())[:MAX_LISTED])
        self.report(
            Severity.NOTE if accumulates else Severity.WARNING,
            f"this hook reads .grad of {wording.names(reads)} before backward() has stored it{blame}",
            at=site,
            fix="for this pass's gradient, read .grad after backward(), or in register_post_accumulate_grad_hook()",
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
