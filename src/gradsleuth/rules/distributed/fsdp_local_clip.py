"""The gradients of an FSDP model are clipped by the norm of one rank's shard.

Under `FullyShardedDataParallel`, each rank holds a shard of the gradient as a plain tensor. `nn.utils.clip_grad_norm_`
scales each shard by its own norm, so the direction of the update changes, and the whole gradient can exceed the limit.
With `fully_shard`, the shards are DTensors, and the function clips them correctly.

Bad:

    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
    model = FSDP(model, device_id=torch.device("cpu"))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches[rank::2]:
        optimizer.zero_grad()
        loss_fn(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()

Good:

    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
    model = FSDP(model, device_id=torch.device("cpu"))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches[rank::2]:
        optimizer.zero_grad()
        loss_fn(model(x), y).backward()
        model.clip_grad_norm_(0.1)
        optimizer.step()
"""

import math

from gradsleuth.analysis.loop.ledger import MEASURING_LIMIT
from gradsleuth.facts.measurements import MeasuredClip
from gradsleuth.rules import wording
from gradsleuth.rules.base import Component, Severity, on
from gradsleuth.rules.distributed.several_ranks import RankRule


class LocalClip(RankRule):
    name = "distributed/fsdp-local-clip"
    examines = "call that clips sharded gradients"
    if_absent = "the program clips no sharded gradients with nn.utils"
    requires = (Component.CLIPPING,)
    needs_steps = 1

    @on(MeasuredClip)
    def on_measured_clip(self, fact: MeasuredClip) -> None:
        sharded = [parameter for parameter in fact.before.scope if parameter.sharded]
        self.examined(count=bool(sharded))
        norm = wording.total_norm(gradient.norm for gradient in fact.before.gradients.values())
        if not fact.by_local_norm or not norm or fact.limit >= MEASURING_LIMIT or self.has_reported(fact.site):
            return
        sizes = {parameter: math.prod(parameter.shape) for parameter in sharded}
        share = sum(parameter.share * size for parameter, size in sizes.items()) / sum(sizes.values())
        self.report(
            Severity.WARNING,
            f"clip_grad_norm_ sees only one rank's shard of {wording.names(sharded)}",
            at=fact.site,
            fix=f"call the FSDP model's own method, which sums over the ranks: model.clip_grad_norm_({fact.limit:g})",
            parameters=sharded,
            details=[
                f"a rank with {share:.0%} of the elements measures {wording.figure(norm)} against the limit of "
                f"{wording.figure(fact.limit)}, and each rank scales by a factor of its own"
            ],
            evidence={"local_norm": norm, "limit": fact.limit, "share": share},
        )
