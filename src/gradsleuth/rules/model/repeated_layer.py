"""One module fills several slots of a `Sequential`, `ModuleList` or `ModuleDict`.

`[Block()] * 5` builds one block and lists it five times, so the model has a fifth of the weights that it seems to have.
Some models tie their layers on purpose, as ALBERT does. The finding is therefore a warning only if the module is built
inside the list that is multiplied, or if it has batch normalisation, whose one set of running statistics cannot suit
several depths. It is a note otherwise, as for the branches of a `ModuleDict`, and also where the code around it speaks
of sharing or tying.

Bad:

    hidden = [nn.Sequential(nn.Linear(8, 8), nn.Tanh())] * 3
    model = nn.Sequential(*hidden, nn.Linear(8, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches:
        train_on(x, y)

Good:

    hidden = [nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(3)]
    model = nn.Sequential(*hidden, nn.Linear(8, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches:
        train_on(x, y)
"""

import ast
import re

from gradsleuth.analysis.code import source
from gradsleuth.facts.measurements import MeasuredBackward
from gradsleuth.facts.structure import LayerRepeated
from gradsleuth.rules.base import BoundedDict, Rule, Severity, Site, on

_TYING = re.compile(r"shar(e|ing)|(?<![a-z])(tie[ds]?|tying)(?![a-z])|recursi|albert|universal", re.IGNORECASE)


class RepeatedLayer(Rule):
    name = "model/repeated-layer"
    if_absent = "no module with trained parameters fills several slots of a container that the program built"

    def start(self) -> None:
        self._waiting: BoundedDict[Site, LayerRepeated | None] = BoundedDict(lambda: None)

    @on(LayerRepeated)
    def on_layer_repeated(self, fact: LayerRepeated) -> None:
        self._waiting[fact.repeated_at] = fact

    @on(MeasuredBackward)
    def on_measured_backward(self, fact: MeasuredBackward) -> None:
        for site, layer in list(self._waiting.items()):
            if layer is not None and not set(layer.parameters).isdisjoint(fact.reached):
                del self._waiting[site]
                self._report(layer)

    def _report(self, layer: LayerRepeated) -> None:
        multiplied = _is_built_in_a_multiplied_list(layer.built_at)
        mixes_depths = layer.has_running_statistics and not layer.in_dict
        certain = (multiplied or mixes_depths) and not _speaks_of_tying(layer.repeated_at)
        details = [f"all {layer.slots} slots compute with the same {len(layer.parameters)} parameter tensors"]
        if mixes_depths:
            details.append("its running statistics mix the inputs of all slots, so eval() suits none of them")
        fix = f"build one for each slot, as in [{layer.kind}(...) for _ in range({layer.slots})]"
        self.report(
            Severity.WARNING if certain else Severity.NOTE,
            f"one {layer.kind} fills {layer.slots} slots, so they all share its weights",
            at=layer.built_at if multiplied else layer.repeated_at,
            fix=fix if certain else f"unless the weights are meant to be tied, {fix}",
            related=[(layer.repeated_at, "the slots are filled here"), (layer.built_at, "the module is built here")],
            parameters=layer.parameters,
            details=details,
            evidence={"slots": layer.slots},
        )


def _is_built_in_a_multiplied_list(site: Site | None) -> bool:
    products = (n for n in source.nodes_in(source.enclosing(site, ast.stmt), ast.BinOp) if isinstance(n.op, ast.Mult))
    lists = (side for n in products for side in (n.left, n.right) if isinstance(side, ast.List | ast.Tuple))
    return site is not None and any(call.lineno == site.line for n in lists for call in source.nodes_in(n, ast.Call))


def _speaks_of_tying(site: Site) -> bool:
    scope = source.enclosing(site, ast.ClassDef) or source.enclosing(site, ast.FunctionDef)
    first, last = (scope.lineno, scope.end_lineno or site.line) if scope is not None else (site.line - 1, site.line)
    return any(_TYING.search(source.line(Site(site.file, line))) for line in range(first, last + 1))
