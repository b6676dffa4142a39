"""FSDP keeps gradients for frozen parameters that share a unit with trainable ones.

With `use_orig_params=True`, FSDP accepts a unit (a module that it wraps) with both kinds of parameter, and trains it
correctly. But FSDP allocates and reduces one gradient for the whole unit, so the frozen part costs as much gradient
memory and communication as if it were trained. The finding is a note.

Bad:

    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
    model[0].requires_grad_(False)
    model = FSDP(model, use_orig_params=True, device_id=torch.device("cpu"))

Good:

    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy
    model[0].requires_grad_(False)
    policy = ModuleWrapPolicy({nn.Linear})
    model = FSDP(model, auto_wrap_policy=policy, use_orig_params=True, device_id=torch.device("cpu"))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    train_on(*batches[rank])
"""

from gradsleuth.analysis.distributed.fsdp_units import Unit, UnitPlan, chosen_by_user, units
from gradsleuth.facts.fsdp import Wrapped
from gradsleuth.facts.units import size
from gradsleuth.rules.base import MAX_ENTRIES, BoundedDict, Severity, Site, on
from gradsleuth.rules.distributed import wrap_advice
from gradsleuth.rules.distributed.several_ranks import WrappingRule


class WastedGradients(WrappingRule):
    name = "distributed/fsdp-wasted-gradients"

    def start(self) -> None:
        self._mixed: BoundedDict[Site | None, BoundedDict[str, Unit | None]] = BoundedDict(
            lambda: BoundedDict(lambda: None, 4 * MAX_ENTRIES)
        )
        """The mixed units of each line, by name. One line may wrap many blocks, one at a time."""

    @on(Wrapped)
    def on_wrapped(self, fact: Wrapped) -> None:
        if fact.model is None:
            return
        earlier = {each for layer in fact.model.walk() if layer.wrapped for each in layer.walk()}
        found = units(fact.model, chosen_by_user(fact.model))
        new = [unit for unit in found if unit.mixes_freezing and unit.layer not in earlier]
        if not new:
            return
        for unit in new:
            self._mixed[fact.site][unit.layer.name] = unit
        mixed = list(filter(None, self._mixed[fact.site].values()))
        frozen = [weight for unit in mixed for weight in unit.frozen]
        wasted = sum(weight.size for weight in frozen) // fact.ranks
        needed = sum(weight.size for unit in mixed for weight in unit.trainable) // fact.ranks
        largest = max(sum(weight.count for weight in unit.frozen) for unit in mixed)
        plan = UnitPlan(fact.model)
        left = sum(weight.size for unit in plan.mixed for weight in unit.frozen)
        fix = "no wrap policy separates them; use fully_shard(), which keeps no gradient for a frozen parameter"
        if left < sum(weight.size for unit in new for weight in unit.frozen):
            fix = wrap_advice.how_to_wrap(plan, fact, has_orig_params=True)
        self.report(
            Severity.NOTE,
            f"FSDP keeps {size(wasted)} of gradients on each rank for frozen parameters, "
            f"in {wrap_advice.listing(wrap_advice.title(unit.layer) for unit in mixed)}",
            at=fact.site,
            fix=fix,
            related=[(site, "the parameters are frozen here") for site in wrap_advice.frozen_at(frozen, fact.site)[:2]],
            subjects=[weight.name for weight in frozen],
            details=[
                f"the trainable parameters in these units need {size(needed)}; the backward pass also builds each "
                f"unit's whole gradient before reducing it, with up to {largest:,} frozen elements",
                *wrap_advice.contents(mixed, by_dtype=False),
                *wrap_advice.caveats(plan),
            ],
            evidence={"wasted_bytes": wasted, "needed_bytes": needed, "mixed_units": len(mixed), "ranks": fact.ranks},
        )
