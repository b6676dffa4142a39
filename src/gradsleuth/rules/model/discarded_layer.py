"""A layer is built, and is overwritten or thrown away before the model uses it.

A loop that assigns every layer to one name, or whose `append` has slipped out of it, keeps only the last layer. The
model then runs, and is shallower than it was meant to be. A name that is assigned twice in a constructor loses a layer
too. That is a warning if the model then calls the remaining layer several times in one pass, and otherwise a note.
Replacing the head of a finished model, overriding a default under a condition, and wrapping a layer are not reported.

Bad:

    model = nn.Sequential()
    for _ in range(3):
        model.add_module("hidden", nn.Linear(8, 8))
    model.add_module("head", nn.Linear(8, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches:
        train_on(x, y)

Good:

    model = nn.Sequential()
    for depth in range(3):
        model.add_module(f"hidden{depth}", nn.Linear(8, 8))
    model.add_module("head", nn.Linear(8, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches:
        train_on(x, y)
"""

import ast
from collections import Counter

from gradsleuth.analysis.code import naming, source
from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.facts.structure import LayerDiscarded
from gradsleuth.facts.tape import LayerCall
from gradsleuth.facts.units import counted
from gradsleuth.rules.base import BoundedDict, Rule, Severity, Site, on


class DiscardedLayer(Rule):
    name = "model/discarded-layer"
    if_absent = "no layer that the program built was lost to a later one"

    def start(self) -> None:
        self._waiting: BoundedDict[Site, LayerDiscarded | None] = BoundedDict(lambda: None)

    @on(LayerDiscarded)
    def on_layer_discarded(self, fact: LayerDiscarded) -> None:
        if fact.parameters and (_is_in_a_loop(fact) or _is_assigned_twice(fact)):
            self._waiting[fact.built_at] = fact

    @on(Flow)
    def on_flow(self, flow: Flow) -> None:
        for site, layer in list(self._waiting.items()):
            if layer is not None and (calls := _calls(flow, layer)):
                del self._waiting[site]
                self._report(layer, calls)

    def _report(self, layer: LayerDiscarded, calls: int) -> None:
        if layer.built_at == layer.successor_built_at:
            message = f"this line builds {layer.count + 1} of {layer.kind}, and only the last becomes part of the model"
            fix = "give each layer its own name, or append each to an nn.ModuleList inside the loop"
            certain = not _chooses(layer.built_at)
        else:
            message = f"this line overwrites a {layer.kind} that the model has never used"
            fix, certain = "give each layer its own name, or remove the first", calls > 1
        self.report(
            Severity.WARNING if certain else Severity.NOTE,
            message,
            at=layer.successor_built_at,
            fix=fix,
            related=[(layer.built_at, "the lost layer is built here")],
            parameters=layer.parameters,
            details=[f"the layer that remains is called {counted(calls, 'time')} in one forward pass"],
            evidence={"lost": layer.count, "calls": calls},
        )


def _is_in_a_loop(layer: LayerDiscarded) -> bool:
    return layer.built_at == layer.successor_built_at and bool(source.enclosing(layer.built_at, (ast.For, ast.While)))


def _chooses(site: Site) -> bool:
    """Return whether the loop has a condition, by which it may keep only some of the layers that it builds."""
    loop = source.enclosing(site, (ast.For, ast.While))
    return isinstance(loop, ast.While) or bool(source.nodes_in(loop, ast.If))


def _is_assigned_twice(layer: LayerDiscarded) -> bool:
    """Return whether one constructor builds both layers, whatever its arguments are."""
    sites = (layer.built_at, layer.successor_built_at)
    first, second = (source.enclosing(site, (ast.FunctionDef, ast.If, ast.Try)) for site in sites)
    return sites[0] != sites[1] and first is second and naming.function_name(sites[0]) == "__init__"


def _calls(flow: Flow, layer: LayerDiscarded) -> int:
    """Return the most times that one call of its parent has called the remaining layer."""
    readers = (each for each in flow.forward if any(value.parameter is layer.parameters[0] for value in each.inputs))
    calls = {_outermost(each.within, layer.successor_built_at) for each in readers if each.within is not None}
    return max(Counter(call.parent for call in calls).values(), default=0)


def _outermost(call: LayerCall, attached_at: Site) -> LayerCall:
    """Return the call of the module that this line attached, given a call of it or of a layer inside it."""
    found = call
    while call.parent is not None:
        call = call.parent
        found = call if call.attached_at == attached_at else found
    return found
