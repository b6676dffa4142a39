"""Reentrant checkpointing gives no gradient to the parameters inside it.

With `use_reentrant=True`, a checkpointed block joins the graph only if one of its inputs requires a gradient. No
input does if the block reads raw data, or frozen embeddings as in LoRA fine-tuning.

Bad:

    from torch.utils.checkpoint import checkpoint
    for x, y in batches:
        optimizer.zero_grad()
        features = checkpoint(model[:2], x, use_reentrant=True)
        loss_fn(model[2](features), y).backward()
        optimizer.step()

Good:

    from torch.utils.checkpoint import checkpoint
    for x, y in batches:
        optimizer.zero_grad()
        features = checkpoint(model[:2], x, use_reentrant=False)
        loss_fn(model[2](features), y).backward()
        optimizer.step()
"""

from gradsleuth.analysis.graph.flow import CutKind, Flow
from gradsleuth.analysis.loop.missing_gradients import GradientMissing
from gradsleuth.rules import wording
from gradsleuth.rules.base import FrameworkSetting, Severity, on
from gradsleuth.rules.gradient.cuts import MissingGradientRule


class CheckpointStarves(MissingGradientRule):
    name = "gradient/checkpoint-starves-parameters"
    examines = "reentrant checkpoint"
    if_absent = "the program does not use reentrant checkpointing"
    framework_settings = (FrameworkSetting.CHECKPOINTING,)
    explains = ("gradient/unused-parameters", "gradient/dead-term")

    @on(Flow)
    def count(self, flow: Flow) -> None:
        self.examined(count=len({each.call for each in flow.forward if each.call and each.call.checkpoint}))

    @on(GradientMissing)
    def on_gradient_missing(self, fact: GradientMissing) -> None:
        cut = fact.blame.cut
        if cut.kind is CutKind.CHECKPOINT:
            self.report(
                Severity.ERROR,
                f"reentrant checkpointing leaves {wording.names(fact.parameters)} without a gradient",
                at=cut.site,
                fix="pass use_reentrant=False; with transformers, put it in gradient_checkpointing_kwargs",
                related=[(fact.optimizer.built_at, "this optimizer holds the parameters")],
                parameters=fact.parameters,
                details=[
                    "no input of the checkpointed block requires a gradient, so the block is not in the graph",
                    f"{fact.optimizer.kind} has stepped {fact.updates} times without a gradient for them",
                ],
                evidence={"parameters": len(fact.parameters), "updates": fact.updates},
            )
