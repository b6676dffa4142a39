"""FSDP's wrap policy puts the modules that share a tied weight into different units.

Each unit (a module that FSDP wraps) copies its parameters into its own flat tensor. The tied weight becomes two weights
that train separately, with no error, and a model that ties them again on loading keeps only one of them.

Bad:

    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy
    model = nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 8))
    model[1].weight = model[0].weight
    model = FSDP(model, auto_wrap_policy=ModuleWrapPolicy({nn.Embedding}), device_id=torch.device("cpu"))

Good:

    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
    model = nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 8))
    model[1].weight = model[0].weight
    model = FSDP(model, device_id=torch.device("cpu"))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    train_on(labels[rank::2], labels[rank::2].roll(1))
"""

from gradsleuth.analysis.distributed.fsdp_units import UnitPlan, chosen_by_user, units
from gradsleuth.facts.fsdp import FsdpLayer, FsdpWeight, Wrapped
from gradsleuth.rules.base import Severity, on
from gradsleuth.rules.distributed import wrap_advice
from gradsleuth.rules.distributed.several_ranks import WrappingRule


class UntiesWeights(WrappingRule):
    name = "distributed/fsdp-unties-weights"

    @on(Wrapped)
    def on_wrapped(self, fact: Wrapped) -> None:
        if fact.model is None or fact.use_orig_params:
            return
        holders: dict[FsdpWeight, list[FsdpLayer]] = {}
        for unit in units(fact.model, chosen_by_user(fact.model)):
            for weight in unit.trainable:
                holders.setdefault(weight, []).append(unit.layer)
        split = {weight: layers for weight, layers in holders.items() if weight.aliases and len(layers) > 1}
        if not split:
            return
        first = next(iter(split))
        self.report(
            Severity.WARNING,
            f"FSDP unties {first.name} from {wrap_advice.listing(first.aliases)}, so that they train separately",
            at=fact.site,
            fix="keep the tied weights in one unit: " + wrap_advice.how_to_wrap(UnitPlan(fact.model), fact),
            related=[(first.attached_at, "the weights are tied here"), (first.made_at, f"{first.name} is made here")],
            subjects=[name for weight in split for name in (weight.name, *weight.aliases)],
            details=[f"each of these units has a copy: {wrap_advice.listing(map(wrap_advice.title, split[first]))}"],
            evidence={"weights": len(split), "copies": len(split[first])},
        )
