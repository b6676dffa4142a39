"""Part of the model contributes to the loss and is held by an optimizer, but never gets a gradient.

The rest of the model trains, so the loss falls and hides the fault. The finding is only a note if pretrained or
eval-mode layers sit behind an explicit `detach()` or `no_grad()`, or if the detached value serves only as a target.

Bad:

    for x, y in batches:
        optimizer.zero_grad()
        features = model[:2](x).detach()
        loss_fn(model[2](features), y).backward()
        optimizer.step()

Good:

    for x, y in batches:
        optimizer.zero_grad()
        features = model[:2](x)
        loss_fn(model[2](features), y).backward()
        optimizer.step()
"""

from gradsleuth.analysis.graph.flow import CutKind
from gradsleuth.analysis.loop.missing_gradients import GradientMissing
from gradsleuth.rules import wording
from gradsleuth.rules.base import FrameworkSetting, Severity, on
from gradsleuth.rules.gradient.cuts import MissingGradientRule, use_of


class NoGradient(MissingGradientRule):
    name = "gradient/no-gradient"
    framework_settings = (FrameworkSetting.LOSS,)
    explains = (
        "gradient/always-zero",
        "gradient/unused-parameters",
        "gradient/dead-term",
        "gradient/unused-term",
        "gradient/sampling-blocks-gradient",
    )

    @on(GradientMissing)
    def on_gradient_missing(self, fact: GradientMissing) -> None:
        blame, cut, parameters = fact.blame, fact.blame.cut, fact.parameters
        if fact.whole_optimizer or blame.loss_is_dead or cut.kind is CutKind.CHECKPOINT:
            return
        culprit = wording.describe_cut(cut)
        explicit = cut.kind is CutKind.NO_GRAD or culprit in (".detach()", "a detach")
        untrained = any(self.run.histories.is_untrained(p) and p.training for p in parameters)
        may_be_deliberate = not untrained or (explicit and not blame.feeds_a_layer)
        if not explicit and cut.kind is not CutKind.DISCRETE:
            may_be_deliberate = not any(parameter.training for parameter in parameters)
        self.report(
            Severity.NOTE if may_be_deliberate else Severity.WARNING,
            f"{culprit} leaves {wording.names(parameters)} without a gradient",
            at=cut.site,
            fix=f"{wording.CUT_FIXES[cut.kind]}; if the parameters should stay fixed, use requires_grad_(False)",
            related=[use_of(cut), (fact.optimizer.built_at, "this optimizer holds the parameters")],
            parameters=parameters,
            details=[
                f"the loss is computed from these parameters, and {fact.optimizer.kind} has stepped "
                f"{fact.updates} times with gradients for other parameters only"
            ],
            evidence={"operator": cut.name, "parameters": len(parameters), "updates": fact.updates},
        )
