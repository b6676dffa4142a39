"""Find on a tape the edges along which a graph network passes messages, and the node pairs and nodes that it scores."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field

from gradsleuth.facts.tape import Operator, Selection

Pair = tuple[int, int]


@dataclass
class Pairs:
    """Two lists of rows that belong together, such as the two rows of an `edge_index`."""

    first: Selection
    second: Selection
    nodes: int
    operator: Operator
    symmetric: bool = False
    """Whether the two nodes' vectors are multiplied with each other, so that a pair and its reverse score alike."""

    @property
    def is_read(self) -> bool:
        return self.first.rows is not None and self.second.rows is not None

    def as_set(self) -> set[Pair]:
        """Return the pairs without self-loops, which many layers add."""
        return {pair for pair in zip(self.first.rows or (), self.second.rows or (), strict=False) if pair[0] != pair[1]}


@dataclass
class GraphUse:
    messages: list[Pairs] = field(default_factory=list)
    """Rows that are taken from one node and added to another."""
    scored: list[Pairs] = field(default_factory=list)
    """Two rows that are taken from one table of node vectors, and added to no node."""
    taken: list[tuple[Operator, Selection]] = field(default_factory=list)
    """All rows that are taken and added to no node."""


def graph_use(operators: Sequence[Operator], counted: Container[int] | None = None) -> GraphUse:
    """Look at the operators whose index is in `counted`, or at all of them."""
    use = GraphUse()
    for operator in operators:
        for selection in operator.selections if counted is None or operator.index in counted else ():
            if not selection.writes:
                use.taken.append((operator, selection))
                continue
            senders = [each for _, each in use.taken if each.size == selection.size and each.rows != selection.rows]
            use.taken = [each for each in use.taken if each[1].size != selection.size]
            found = [Pairs(each, selection, operator.inputs[0].shape[0], operator) for each in senders[-1:]]
            use.messages += [each for each in found if not any(_are_equal(each, other) for other in use.messages)]
    use.scored = list(_scored(use.taken, operators))
    return use


def _scored(taken: list[tuple[Operator, Selection]], operators: Sequence[Operator]) -> Iterator[Pairs]:
    waiting: tuple[Operator, Selection] | None = None
    for operator, selection in taken:
        table = operator.inputs[0]
        is_learnt = table.source is not None or table.writer is not None or table.parameter is not None
        if len(table.shape) < 2 or "float" not in table.dtype or not is_learnt or not operator.outputs:
            continue
        if waiting is None or (waiting[0].inputs[0].storage, waiting[1].size) != (table.storage, selection.size):
            waiting = (operator, selection)
            continue
        results = {waiting[0].outputs[0].storage, operator.outputs[0].storage}
        products = (each for each in operators if each.name in ("mul", "bmm") and len(each.inputs) == 2)
        symmetric = any({value.storage for value in each.inputs} == results for each in products)
        yield Pairs(waiting[1], selection, table.shape[0], operator, symmetric)
        waiting = None


def _are_equal(one: Pairs, other: Pairs) -> bool:
    return (one.first.rows, one.second.rows) == (other.first.rows, other.second.rows)
