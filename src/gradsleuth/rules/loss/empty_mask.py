"""A mask in the loss selects nothing, batch after batch.

Every target is the ignored index, or a comparison is never true, so the model learns nothing from the loss or from
one of its terms. A mask that depends on the model, as a confidence threshold does, is not reported. Neither is a
mask that is ever seen to select something. The finding is only a note if the mask looks like one branch of a piecewise
loss, and the other terms train every parameter that it would. A language model has no targets if every answer is
truncated away, or if the marker that begins the answer is never found.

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

from collections.abc import Iterator
from dataclasses import dataclass

from gradsleuth.analysis.graph import paths
from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.analysis.loop.sequences import Sequences
from gradsleuth.facts.loop import Backward
from gradsleuth.facts.requests import MeasureMore
from gradsleuth.facts.tape import Extent, Operator, Value
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, FrameworkSetting, Parameter, Rule, Severity, Site, on

TAPES = 4  # Tapes needed to report a mask that empties the whole loss.
TERM_TAPES = 8  # Tapes needed to report a mask that empties one term, so that a later recheck is among them.
RECHECK_STEPS = (24, 48, 96, 192, 384)  # On these steps, a mask that has been empty so far is taped again.
TERM_ELEMENTS = 1000  # Mask elements needed for a term. Labels rarer than one in this many teach nothing anyway.
TOKEN_BATCHES = 6  # Batches of tokens without a target that are needed, since a large model may get only three tapes.

_LOGIC = paths.COMPARISONS | {"bitwise_and", "bitwise_not", "logical_and", "logical_not", "bitwise_or"}
_THRESHOLDS = ("gt", "ge", "lt", "le")

_FIX = "check the condition that builds the mask: whether it is inverted, and the value that it compares with"
_FIX_FOR_TOKENS = (
    "check that the length limit leaves room for the answers, and that only prompts and padding are masked"
)

_Place = tuple[Site | None, bool]
"""A line, and whether the mask is the ignored index of a built-in loss, since one line may have both kinds."""


@dataclass
class _Mask:
    tapes: int = 0
    zero_tapes: int = 0
    """The number of tapes on which no parameter got a non-zero gradient."""
    elements: int = 0
    has_selected: bool = False
    reported: bool = False


class EmptyMask(Rule):
    name = "loss/empty-mask"
    examines = "mask"
    if_absent = "the loss has no ignored index, and no mask that is computed from the data"
    framework_settings = (FrameworkSetting.IGNORED_LABELS,)
    explains = ("gradient/always-zero", "numerics/born-in-forward", "update/not-applied")
    needs_tapes = 1

    def start(self) -> None:
        self._masks: BoundedDict[_Place, _Mask] = BoundedDict(_Mask)
        self._empty_batches: int | None = 0
        """The number of batches of tokens so far, or None once one has had a target."""
        self._tokens_at: Site | None = None

    @on(Sequences)
    def on_sequences(self, fact: Sequences) -> None:
        batch = fact.source.batch
        if self._empty_batches is None or not fact.source.predicts:
            return
        self._empty_batches = None if fact.source.targets else self._empty_batches + 1
        if self._empty_batches is None and self._tokens_at is not None:
            self.withdraw(self._tokens_at)
        elif self._empty_batches == TOKEN_BATCHES and not any(mask.reported for mask in self._masks.values()):
            self._tokens_at = batch.site
            self.report(
                Severity.WARNING,
                "every target is the ignored index, so the model learns nothing from the loss",
                at=batch.site,
                fix=_FIX_FOR_TOKENS,
                parameters=filter(self.run.is_trained, batch.model.parameters),
                details=[f"none of the first {TOKEN_BATCHES} batches of tokens had a target"],
                evidence={"batches": TOKEN_BATCHES},
            )

    @on(Backward)
    def on_backward(self, fact: Backward) -> None:
        if fact.step in RECHECK_STEPS and any(not mask.has_selected for mask in self._masks.values()):
            self.send(MeasureMore(deep=True))

    @on(Flow)
    def on_flow(self, flow: Flow) -> None:
        found: dict[_Place, tuple[Operator, Value]] = {}
        for operator, mask, empty in _selections(flow):
            place = (operator.site, operator.function is not None)
            self._masks[place].has_selected |= not empty
            found[place] = (operator, mask)
        taught = _with_gradients(flow) if found else set()
        for place, (operator, mask) in found.items():
            state, site = self._masks[place], operator.site
            state.tapes, state.zero_tapes = state.tapes + 1, state.zero_tapes + (not taught)
            state.elements += paths.size(mask)
            if state.has_selected:
                self.examined(place)
                if state.reported:
                    self.withdraw(site)
            elif state.zero_tapes >= TAPES or (state.tapes >= TERM_TAPES and state.elements >= TERM_ELEMENTS):
                self._report(flow, operator, mask, state, taught)
            else:
                self.decline(f"the mask on {wording.line(site)} has selected nothing so far; train for longer", place)

    def _report(self, flow: Flow, operator: Operator, mask: Value, state: _Mask, taught: set[Parameter]) -> None:
        if state.reported or (self._empty_batches and self._tokens_at is not None):
            return
        state.reported = True
        behind = [flow.operators[index] for index in sorted(flow.behind(flow.producers(mask)), reverse=True)]
        built_at = [o.site for o in behind if o.name in _LOGIC or o.name.startswith(("masked_fill", "fill"))]
        ignored = operator.function is not None
        cause = "every target is the ignored index" if ignored else "a mask selects nothing"
        what = "the loss" if state.zero_tapes == state.tapes else "a term of the loss"
        reached = flow.parameters(flow.live[operator.index])
        untaught = [parameter for parameter in reached if parameter not in taught]
        is_branch = bool(taught) and not untaught and not ignored and _is_branch(flow, mask)
        details = [f"none of {state.elements:,} elements was selected, over the {state.tapes} steps examined"]
        if is_branch:
            details.append("this is harmless if the term is a branch of the loss that this data is not meant to take")
        self.report(
            Severity.NOTE if is_branch else Severity.WARNING,
            f"{cause}, so the model learns nothing from {what}",
            at=operator.site,
            fix=_FIX_FOR_TOKENS if self._empty_batches else _FIX,
            related=[(site, "the mask is built here") for site in dict.fromkeys(built_at)][:2],
            parameters=untaught or reached,
            details=details,
            evidence={"elements": state.elements, "tapes": state.tapes},
        )


def _with_gradients(flow: Flow) -> set[Parameter]:
    nodes = flow.tape.nodes
    pairs = ((edge, norm) for node in nodes for edge, norm in zip(node.edges, node.outgoing, strict=False))
    return {p for edge, norm in pairs if edge is not None and norm > 0 and (p := nodes[edge].parameter) is not None}


def _is_branch(flow: Flow, mask: Value) -> bool:
    """Return whether the mask is a threshold on real numbers, or other masks on the same data take the other cases."""
    tests = [o for i in flow.behind(flow.producers(mask)) if (o := flow.operators[i]).name in paths.COMPARISONS]
    if any(test.name in _THRESHOLDS and paths.is_float(test.inputs[0]) for test in tests):
        return True
    data = {test.inputs[0].storage for test in tests}
    others = [o.outputs[0].extent for o in flow.path if o.name in paths.COMPARISONS and o.inputs[0].storage in data]
    return (1, 1) in others or others.count(Extent(0, 1)) > 1


def _selections(flow: Flow) -> Iterator[tuple[Operator, Value, bool]]:
    """Yield each operator that applies a mask computed from the data, the mask, and whether it selects nothing."""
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
            blocking_value = 0 if name == "where" and operator.inputs[1] is live[0] else 1
            yield operator, mask, mask.extent == (blocking_value, blocking_value)


def _is_one_sided_mask(flow: Flow, mask: Value) -> bool:
    """Return whether this is a mask whose complement is unused, unlike the `m` of `m * a + (1 - m) * b`."""
    base = paths.base(flow, mask)
    if base.dtype != "bool" and not (base.extent == (0, 0) and not paths.is_float(base)):
        return False
    shared = {mask.storage, base.storage}
    readers = (operator for operator in flow.path if operator.inputs and operator.inputs[0].storage in shared)
    maker = flow.maker(base)
    negated = maker.inputs[0] if maker is not None and maker.name in ("bitwise_not", "logical_not") else None
    both_used = negated and any(v.storage == negated.storage for o in flow.path if o is not maker for v in o.inputs)
    return not both_used and not any(reader.name in ("rsub", "bitwise_not", "logical_not") for reader in readers)
