"""A mask in the loss selects nothing, batch after batch.

Every target is the ignored index, or a comparison is never true, so the loss or a term of it teaches nothing. A
mask that depends on the model, as a confidence threshold does, or that is ever seen to select something, is left
alone.

Bad:

    for x, y in batches:
        optimizer.zero_grad()
        losses = nn.functional.cross_entropy(model(x), y, reduction="none")
        (losses * (y < 0)).mean().backward()
        optimizer.step()

Good:

    for x, y in batches:
        optimizer.zero_grad()
        losses = nn.functional.cross_entropy(model(x), y, reduction="none")
        (losses * (y > 0)).mean().backward()
        optimizer.step()
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from gradsleuth.analysis.graph import paths
from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.facts.base import on
from gradsleuth.facts.findings import Severity
from gradsleuth.facts.loop import Backward
from gradsleuth.facts.requests import MeasureMore
from gradsleuth.facts.subjects import Site
from gradsleuth.facts.tape import Operator, Value
from gradsleuth.rules.base import BoundedDict, Rule
from gradsleuth.rules.framework_locations import FrameworkSetting

TAPES = 4  # For a mask that empties the whole loss.
TERM_TAPES = 8  # For one that empties a term: the first tapes and a later look.
LOOKS = (24, 48, 96, 192, 384)  # Steps at which a mask that is empty so far is looked at again.
TERM_ELEMENTS = 1000  # Labels rarer than one in this many are not learnt from anyway.

_LOGIC = paths.COMPARISONS | {"bitwise_and", "bitwise_not", "logical_and", "logical_not", "bitwise_or"}


@dataclass
class _Mask:
    tapes: int = 0
    barren_tapes: int = 0
    """On which no parameter got any gradient."""
    elements: int = 0
    has_selected: bool = False


class EmptyMask(Rule):
    name = "loss/empty-mask"
    framework_settings = (FrameworkSetting.IGNORED_LABELS,)
    explains = ("gradient/always-zero", "numerics/born-in-forward", "update/not-applied")
    needs_tapes = TAPES

    def start(self) -> None:
        self._masks: BoundedDict[Site | None, _Mask] = BoundedDict(_Mask)

    @on(Backward)
    def passed(self, fact: Backward) -> None:
        if fact.step in LOOKS and any(not mask.has_selected for mask in self._masks.values()):
            self.send(MeasureMore(deep=True))

    @on(Flow)
    def taped(self, flow: Flow) -> None:
        found: dict[Site | None, tuple[Operator, Value]] = {}
        for operator, mask, empty in _selections(flow):
            self._masks[operator.site].has_selected |= not empty
            found[operator.site] = (operator, mask)
        barren = bool(found) and _is_barren(flow)
        for site, (operator, mask) in found.items():
            state = self._masks[site]
            state.tapes, state.barren_tapes = state.tapes + 1, state.barren_tapes + barren
            state.elements += paths.size(mask)
            if state.has_selected:
                self.withdraw(site)
            elif state.barren_tapes >= TAPES or (state.tapes >= TERM_TAPES and state.elements >= TERM_ELEMENTS):
                self._report(flow, operator, mask, state)

    def _report(self, flow: Flow, operator: Operator, mask: Value, state: _Mask) -> None:
        if self.has_reported(operator.site):
            return
        behind = [flow.operators[index] for index in sorted(flow.behind(flow.producers(mask)), reverse=True)]
        made = [each.site for each in behind if each.name in _LOGIC or each.name.startswith(("masked_fill", "fill"))]
        ignored = operator.function is not None
        cause = "every target is the ignored index" if ignored else "a mask selects nothing"
        what = "the loss" if state.barren_tapes == state.tapes else "a term of the loss"
        self.report(
            Severity.WARNING,
            f"{cause}, so {what} teaches nothing",
            at=operator.site,
            fix="check the condition that builds it: its sense, and the value that it compares with",
            related=[(site, "the mask is built here") for site in dict.fromkeys(made)][:2],
            details=[f"none of {state.elements:,} elements was selected, over {state.tapes} taped steps"],
            evidence={"elements": state.elements, "tapes": state.tapes},
        )


def _is_barren(flow: Flow) -> bool:
    nodes = flow.tape.nodes
    pairs = ((edge, norm) for node in nodes for edge, norm in zip(node.edges, node.outgoing, strict=False))
    return not any(norm > 0 for edge, norm in pairs if edge is not None and nodes[edge].parameter is not None)


def _selections(flow: Flow) -> Iterator[tuple[Operator, Value, bool]]:
    """Each operator that applies a mask from the data, and whether it lets nothing through."""
    for loss in paths.losses(flow):
        target, ignored = loss.target, loss.options.get("ignore_index")
        if target is not None and target.extent is not None and ignored is not None and not flow.depends_of(target):
            yield flow.operators[loss.last], target, target.extent == (ignored, ignored)
    for operator in flow.path:
        masks = [value for value in operator.inputs if not flow.depends_of(value) and paths.size(value) > 1]
        live = [value for value in operator.inputs if flow.live_of(value)]
        if operator.index not in flow.head or operator.function is not None or len(live) != 1 or not masks:
            continue
        mask, name = masks[0], operator.name.rstrip("_")
        if name not in ("index", "masked_select", "mul", "where", "masked_fill") or not _is_one_sided_mask(flow, mask):
            continue
        if name in ("index", "masked_select") and mask.dtype == "bool":
            yield operator, mask, not paths.size(operator.outputs[0])
        elif name == "mul":
            yield operator, mask, mask.extent == (0, 0)
        elif name in ("where", "masked_fill") and mask.dtype == "bool":
            shut = 0 if name == "where" and operator.inputs[1] is live[0] else 1
            yield operator, mask, mask.extent == (shut, shut)


def _is_one_sided_mask(flow: Flow, mask: Value) -> bool:
    """Unlike the `m` of `m * a + (1 - m) * b`, which chooses between two terms."""
    base = paths.base(flow, mask)
    if base.dtype != "bool" and not (base.extent == (0, 0) and not paths.is_float(base)):
        return False
    shared = {mask.storage, base.storage}
    readers = (operator for operator in flow.path if operator.inputs and operator.inputs[0].storage in shared)
    maker = flow.maker(base)
    negated = maker is not None and maker.name in ("bitwise_not", "logical_not")
    positive = maker.inputs[0].storage if maker is not None and negated else None
    twin = negated and any(o is not maker and any(v.storage == positive for v in o.inputs) for o in flow.path)
    return not twin and not any(reader.name in ("rsub", "bitwise_not", "logical_not") for reader in readers)
