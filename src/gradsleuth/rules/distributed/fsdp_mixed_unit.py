"""FSDP raised an error because one unit holds both frozen and trainable parameters, or several dtypes.

`FullyShardedDataParallel` joins the parameters of each unit (a module that it wraps) into one tensor, which has one
`requires_grad` and one dtype. FSDP stops at the first unit that is mixed. The finding names all the mixed units, and
gives a wrap policy that keeps your units and separates the different kinds of parameter. `gradsleuth.fsdp_plan(model)`
gives such a policy ahead of time.

Bad:

    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
    model[0].requires_grad_(False)
    model = FSDP(model, device_id=torch.device("cpu"))

Good:

    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy
    model[0].requires_grad_(False)
    model = FSDP(model, auto_wrap_policy=ModuleWrapPolicy({nn.Linear}), device_id=torch.device("cpu"))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    train_on(*batches[rank])
"""

from gradsleuth.analysis.distributed.fsdp_units import UnitPlan, chosen_by_user, units
from gradsleuth.facts.fsdp import Wrapped, WrapRefused
from gradsleuth.facts.loop import Backward
from gradsleuth.rules.base import Severity, Site, on
from gradsleuth.rules.distributed import wrap_advice
from gradsleuth.rules.distributed.several_ranks import WrappingRule


class MixedUnit(WrappingRule):
    name = "distributed/fsdp-mixed-unit"

    def start(self) -> None:
        self._refused_at: Site | None = None

    @on(Wrapped, Backward)
    def on_progress(self, _: Wrapped | Backward) -> None:
        """Withdraw the finding, because the program has caught the error and gone on."""
        self.withdraw(self._refused_at)

    @on(WrapRefused)
    def on_wrap_refused(self, fact: WrapRefused) -> None:
        found = units(fact.model, chosen_by_user(fact.model))
        by_dtype = [unit for unit in found if unit.mixes_dtypes]
        by_freezing = [unit for unit in found if unit.mixes_freezing and not fact.use_orig_params]
        mixed = by_dtype if fact.over_dtypes else by_freezing
        if not mixed:
            return
        plan = UnitPlan(fact.model, only_dtypes=fact.use_orig_params)
        weights = [weight for unit in mixed for weight in unit.weights]
        related: list[tuple[Site | None, str]]
        if fact.over_dtypes:
            mix = " and ".join(dict.fromkeys(weight.dtype for weight in weights))
            cast = {weight.cast_at: weight for weight in reversed(weights)}
            related = [(site, f"{weight.name} is cast to {weight.dtype} here") for site, weight in cast.items()]
            related += [(w.made_at, f"{w.name} is made here") for w in {w.dtype: w for w in weights}.values()]
        else:
            mix = "frozen and trainable"
            related = [(site, "the parameters are frozen here") for site in wrap_advice.frozen_at(weights, fact.site)]
        self.withdraw(self._refused_at)
        self._refused_at = fact.site
        self.report(
            Severity.ERROR,
            f"FSDP refuses to mix {mix} parameters, as {len(mixed)} {'units do' if mixed[1:] else 'unit does'}: "
            + wrap_advice.listing(wrap_advice.title(unit.layer) for unit in mixed),
            at=fact.site,
            fix=wrap_advice.how_to_wrap(plan, fact),
            related=related[: wrap_advice.MAX_NAMED],
            subjects=[weight.name for weight in weights],
            details=[
                *wrap_advice.contents(by_freezing, by_dtype=False),
                *wrap_advice.contents(by_dtype, by_dtype=True),
                *wrap_advice.caveats(plan),
            ],
            evidence={
                "units": ", ".join(wrap_advice.title(unit.layer) for unit in mixed),
                "mixed_units": len(mixed),
                "mixed_units_after_fix": len(plan.mixed),
            },
        )
