"""The edges or the nodes that an evaluation scores are not held out of training.

An edge leaks if it was trained on in the other direction, as when the two directions of an undirected graph are split
independently, or if it is in the `edge_index` along which the model passes messages. A node leaks if the masks of the
splits overlap. The score then measures what the model has been shown.

The rule applies to training on one whole graph. It does not report a score on the training edges or on the training
mask, a score on the whole graph, or the classification of edges that are all known to exist. An edge whose reverse was
trained on draws only a note if the model can tell the two apart, since the graph may be directed. So does a mask
that is scored beside a held-out one, since it may select a group of nodes and not a split.

Bad:

    edges = torch.randint(640, (2, 500))
    edges = torch.cat([edges, edges.flip(0)], 1)[:, torch.randperm(1000)]
    train_edges, test_edges = edges[:, :800], edges[:, 800:]
    def score(pairs):
        z = model(inputs)
        return (z[pairs[0]] * z[pairs[1]]).sum(1)

    for step in range(20):
        optimizer.zero_grad()
        scores = score(torch.cat([train_edges, torch.randint(640, (2, 800))], 1))
        nn.functional.binary_cross_entropy_with_logits(scores, (torch.arange(1600) < 800).float()).backward()
        optimizer.step()
    with torch.no_grad():
        recall = (score(test_edges) > 0).float().mean()

Good:

    edges = torch.randint(640, (2, 1000))
    train_edges, test_edges = edges[:, :800], edges[:, 800:]
    def score(pairs):
        z = model(inputs)
        return (z[pairs[0]] * z[pairs[1]]).sum(1)

    for step in range(20):
        optimizer.zero_grad()
        scores = score(torch.cat([train_edges, torch.randint(640, (2, 800))], 1))
        nn.functional.binary_cross_entropy_with_logits(scores, (torch.arange(1600) < 800).float()).backward()
        optimizer.step()
    with torch.no_grad():
        recall = (score(test_edges) > 0).float().mean()
"""

import functools
from dataclasses import dataclass, field

from gradsleuth.analysis.code import splits
from gradsleuth.analysis.graph import selections
from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.analysis.graph.selections import GraphUse, Pair, Pairs
from gradsleuth.facts.data.batches import Batch, TrainingBatch
from gradsleuth.facts.loop import End, OptimizerBuilt, WeightsLoaded
from gradsleuth.facts.requests import TapeEvaluation
from gradsleuth.facts.tape import Evaluation, Selection
from gradsleuth.rules.base import Component, Rule, Severity, Site, on

TAPES = 2  # This many steps tell the edges that are always trained on from the negatives that are drawn anew.
MAX_EVALUATIONS = 6  # The rule requests a tape for at most this many lines that evaluate.
MIN_SHARED = 8  # At least this many evaluated pairs or nodes must leak,
MIN_SHARE = 0.1  # and this share of them. Pairs must exceed what chance gives by as much.
WHOLE_SET = 0.9  # This share counts as all.
SAME_EDGES = 0.15  # Steps that share this part of their pairs train on all edges each time, with up to five negatives.
NEGATIVES = 0.2  # In link prediction, at least this share of the trained pairs are no edges of the graph.


@dataclass
class _Graph:
    """What the first steps on one graph have shown."""

    features: tuple[int, ...]
    """The digests of the rows of the model's input. There are none if the nodes' vectors are parameters."""
    steps: list[GraphUse] = field(default_factory=list)
    stack: tuple[Site, ...] = ()
    requested: set[tuple[Site, ...]] = field(default_factory=set)
    reloaded: bool = False

    @functools.cached_property
    def pairs_by_step(self) -> list[set[Pair]]:
        return [_union(each.scored) for each in self.steps]

    @functools.cached_property
    def messages(self) -> set[Pair]:
        return _union([pairs for each in self.steps for pairs in each.messages])

    @functools.cached_property
    def mask(self) -> tuple[int, Selection] | None:
        """The number of nodes and those that are trained on, if every step takes the same ones from one result."""
        taken = [[each for each in step.taken if each[0].inputs[0].requires_grad] for step in self.steps]
        if not all(taken):
            return None
        operator, first = taken[0][0]
        is_fixed = all(each.rows == first.rows for step in taken for _, each in step)
        nodes = operator.inputs[0].shape[0]
        return (nodes, first) if is_fixed and first.size < WHOLE_SET * nodes and nodes == len(self.features) else None


class GraphLeak(Rule):
    name = "data/graph-leak"
    examines = "evaluated set of edges or nodes"
    if_absent = "the program evaluates no pairs of nodes, and no mask of nodes, on a graph that it trains on"
    uses = (Component.TAPE,)

    def start(self) -> None:
        self._graph: _Graph | None = None
        self._scores_held_out = False
        self._unnamed: dict[Site | None, tuple[_Graph, Selection, int]] = {}
        """The overlapping masks that no name marks as held out. They are judged at the end, beside the other scores."""

    @on(OptimizerBuilt, WeightsLoaded)
    def on_new_training(self, fact: OptimizerBuilt | WeightsLoaded) -> None:
        """The next fold may train on another split. Loading the best weights for a test leaves the split as it is."""
        if isinstance(fact, OptimizerBuilt):
            self._graph = None
        elif self._graph is not None:
            self._graph.reloaded = True

    @on(TrainingBatch)
    def on_training_batch(self, fact: TrainingBatch) -> None:
        """Where the nodes differ from step to step, an index does not stand for one node."""
        graph = self._graph
        if graph is not None and (graph.reloaded or all(each.rows != graph.features for each in fact.batches)):
            self._graph = None

    @on(Flow)
    def on_flow(self, flow: Flow) -> None:
        tape, graph = flow.tape, self._graph
        batch = next((call.batch for call in tape.model_calls if call.batch is not None and call.grad_enabled), None)
        if batch is None or (graph and len(graph.steps) >= TAPES) or not any(o.selections for o in tape.operators):
            return
        behind = flow.behind(index for root in tape.roots for index in flow.producers(root))
        self._graph = graph = graph or _Graph(batch.rows)
        graph.steps.append(selections.graph_use(tape.operators, behind))
        graph.stack = batch.stack

    @on(Batch)
    def on_batch(self, batch: Batch) -> None:
        graph = self._graph
        if graph is None or len(graph.steps) < TAPES or (batch.grad_enabled and batch.mode.training):
            return
        is_new = batch.stack not in graph.requested and len(graph.requested) < MAX_EVALUATIONS
        if is_new and batch.rows == graph.features and (graph.steps[0].scored or graph.mask):
            graph.requested.add(batch.stack)
            self.send(TapeEvaluation())

    @on(Evaluation)
    def on_evaluation(self, evaluation: Evaluation) -> None:
        graph, batch = self._graph, evaluation.call.batch
        if graph is None or batch is None or batch.stack not in graph.requested:
            return
        # The tape goes on until the next step, and may hold the evaluation of another graph.
        others = [c for c in evaluation.later_calls if c.batch and c.module == evaluation.call.module]
        ends = [c.operators.start for c in others if c.batch and c.batch.rows != graph.features]
        operators = [each for each in evaluation.operators if not ends or each.index < ends[0]]
        use = selections.graph_use(operators)
        if graph.steps[0].scored:
            for pairs in (each for each in use.scored if each.nodes == graph.steps[0].scored[0].nodes):
                earlier = [each for each in use.messages if each.operator.index < pairs.operator.index]
                self._judge_pairs(graph, pairs, earlier[-1:])
        elif graph.mask is not None:
            for operator, selection in use.taken:
                if operator.inputs[0].shape[0] == graph.mask[0] and operator.inputs[0].source is not None:
                    self._judge_nodes(graph, *graph.mask, selection)

    @on(End)
    def on_end(self, _: End) -> None:
        for graph, selection, shared in self._unnamed.values():
            may_be_a_group = self._scores_held_out and not splits.goes_through_splits(selection.stack)
            self._report_nodes(Severity.NOTE if may_be_a_group else Severity.WARNING, graph, selection, shared)

    def _judge_pairs(self, graph: _Graph, pairs: Pairs, messages: list[Pairs]) -> None:
        trained_lists = [each for step in graph.steps for each in (*step.scored, *step.messages)]
        if not all(each.is_read for each in (pairs, *messages, *trained_lists)):
            self.decline("the graph has too many edges to compare")
            return
        scored, passed, by_step = pairs.as_set(), _union(messages), graph.pairs_by_step
        trained = set().union(*by_step)
        if len(scored) < MIN_SHARED or not trained:
            return
        self.examined()
        if len(trained - graph.messages) < NEGATIVES * len(trained):
            return  # The task is to label edges that are known to exist.
        chance = min(2 * len(trained | passed) / pairs.nodes**2, 1.0)
        least = max(MIN_SHARED, (chance + MIN_SHARE) * len(scored))
        same, rest = scored & trained, scored - trained
        reverse = {(a, b) for a, b in rest if (b, a) in trained}
        # A graph that changes over time has the same edge again and again, and that is what is predicted.
        is_static = len(graph.messages & passed) >= WHOLE_SET * len(graph.messages)
        in_graph = (rest & passed) if is_static else set()
        name = splits.held_out_name(pairs.second.stack)
        # Without a name, the pairs may be the training edges, some of which come in steps that were not recorded.
        all_known = len(set.intersection(*by_step)) >= SAME_EDGES * len(by_step[0])
        is_held_out = name is not None or (all_known and len(same) < least)
        if is_held_out and len(reverse) >= least and len(reverse) >= len(in_graph - reverse):
            cause = "were trained on in the other direction"
            fix = "keep one direction of each edge, split those, and add the reverse edges only after the split"
            is_proved = pairs.symmetric or len(reverse & passed) >= least
            leaked, severity = reverse, Severity.WARNING if is_proved else Severity.NOTE
        elif is_held_out and len(in_graph) >= least:
            cause, leaked, severity = "are edges along which the model passes messages", in_graph, Severity.WARNING
            fix = "leave the held-out edges, in both directions, out of the edge_index that the model is given"
        elif name is not None and len(same) >= least and len(same) < WHOLE_SET * len(set.intersection(*by_step)):
            cause, leaked, severity = "were trained on", same, Severity.WARNING
            fix = "split the edges once, so that no edge is in two splits"
        else:
            return
        details = [f"chance would give about {round(chance * len(scored)):,}, among {pairs.nodes:,} nodes"]
        if leaked is reverse and (both := len(reverse & passed)):
            details.append(f"{both:,} of them are also edges along which the model passes messages")
        message = f"{len(leaked):,} of the {len(scored):,} node pairs {_where(name)} {cause}"
        self._report(severity, graph, pairs.second, message, fix, details, (len(leaked), len(scored)))

    def _judge_nodes(self, graph: _Graph, nodes: int, mask: Selection, selection: Selection) -> None:
        if mask.rows is None or selection.rows is None:
            self.decline("the graph has too many nodes to compare")
            return
        scored = set(selection.rows)
        if not MIN_SHARED <= len(scored) == selection.size < WHOLE_SET * nodes:
            return
        self.examined()
        shared = len(scored.intersection(mask.rows))
        if shared < max(MIN_SHARED, MIN_SHARE * len(scored)):
            self._scores_held_out = True
        elif splits.held_out_name(selection.stack) is not None:
            self._report_nodes(Severity.WARNING, graph, selection, shared)
        elif shared < WHOLE_SET * min(len(scored), mask.size) and len(self._unnamed) < MAX_EVALUATIONS:
            self._unnamed[next(iter(selection.stack), None)] = (graph, selection, shared)

    def _report_nodes(self, severity: Severity, graph: _Graph, selection: Selection, shared: int) -> None:
        where = _where(splits.held_out_name(selection.stack))
        message = f"{shared:,} of the {selection.size:,} nodes {where} are also in the training mask"
        fix = "make all masks from one permutation of the nodes, so that no node is in two of them"
        details = [f"the loss is computed on {graph.mask[1].size:,} of {graph.mask[0]:,} nodes"] if graph.mask else []
        self._report(severity, graph, selection, message, fix, details, (shared, selection.size))

    def _report(
        self,
        severity: Severity,
        graph: _Graph,
        selection: Selection,
        message: str,
        fix: str,
        details: list[str],
        counts: tuple[int, int],
    ) -> None:
        taken = graph.steps[0].scored[0].second if graph.steps[0].scored else graph.mask[1] if graph.mask else selection
        split_at = splits.split_line(selection.stack, (*taken.stack, *graph.stack))
        lines = list(zip(selection.stack, ("they are scored here", "from this call"), strict=False))
        self.report(
            severity,
            message,
            at=split_at or next(iter(selection.stack), None),
            fix=fix,
            related=[*lines, (next(iter(graph.stack), None), "the model is trained here")],
            details=details,
            evidence={"shared": counts[0], "evaluated": counts[1]},
        )


def _union(lists: list[Pairs]) -> set[Pair]:
    return set().union(*(each.as_set() for each in lists))


def _where(name: str | None) -> str:
    return f"in {name}" if name else "that are evaluated"
