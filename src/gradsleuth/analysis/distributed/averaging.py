"""Tell from the sketches of two ranks' weights whether something outside the optimizer pulls the replicas together."""

import math
from collections.abc import Collection, Iterable, Sequence

from gradsleuth.analysis.distributed.drift import MAX_EQUAL_GAP, pairs
from gradsleuth.facts.ranks import ReplicaSketch, SnapshotPair, WeightMove

MIN_MOVED_SHARE = 1 / 3  # Averaging changes many of the tensors that differ, and a clamp on a temperature only one.
MAX_RESIDUAL = 0.05  # Mixing scales the whole difference by one factor, and rounding leaves less than this share over.
MAX_LEFT = 2 / 3  # Gossip among many ranks has no one factor, but leaves at most this share of the distance.
SETTLING_UPDATES = 4  # In the first updates the distance is so small that clamping the weights removes as much of it.
MIN_COSINE = 0.4  # The way to the mean of many ranks has a cosine of 0.7 with the way to one, less the sketches' noise.
MEAN_DISTANCES = (0.2, 1.25)  # The mean is 0.5 to 0.7 times as far as another rank, with the same allowance.
MAX_ALIKE_SHARE = 0.1  # Copies that differ by less than this share of the way that they have come learn the same thing.
MIN_ALIKE_UPDATES = 24  # Before this update, any two copies mostly move away from their initial values alike.


def pulled_together(fact: SnapshotPair, names: Collection[str]) -> bool:
    """Return whether the changes that both ranks saw between two updates brought these parameters closer."""
    theirs = {move.name: move for move in fact.peer.moves}
    both = [(own, theirs[own.name]) for own in fact.own.moves if own.name in theirs and own.name in names]
    apart = [(own, peer) for own, peer in both if own.before.gap(peer.before) > MAX_EQUAL_GAP]
    moved = [(own, peer) for own, peer in apart if own.before != own.after or peer.before != peer.after]
    if not moved or len(moved) < max(MIN_MOVED_SHARE * len(apart), min(len(apart), 2)):
        return False
    before = _differences((own.before, peer.before) for own, peer in moved)
    after = _differences((own.after, peer.after) for own, peer in moved)
    sizes = [(move.before.norm, move.after.norm) for pair in moved for move in pair]
    size_before, size_after = (math.hypot(*norms) for norms in zip(*sizes, strict=True))
    if not (any(before) and size_after):
        return False
    # The distance is relative to the size of the weights, since weight decay shrinks both alike.
    left = math.hypot(*after) / math.hypot(*before) * size_before / size_after
    factor = _dot(after, before) / _dot(before, before)
    mixed = math.dist(after, [factor * each for each in before]) < MAX_RESIDUAL * math.dist(after, before)
    return (mixed and left < (1 + factor) / 2 < 1) or (left <= MAX_LEFT and fact.own.number > SETTLING_UPDATES)


def moved_to_the_mean(moves: Iterable[WeightMove], latest: SnapshotPair, names: Collection[str]) -> bool:
    """Return whether this rank's weights moved a good part of the way to where the other rank's were last seen."""
    replicas = pairs(latest)
    known = [(move, *replicas[move.name]) for move in moves if move.name in names and move.name in replicas]
    step = _differences((move.after, move.before) for move, _, _ in known)
    way = _differences((peer.weights, own.weights) for _, own, peer in known)
    length, distance = math.hypot(*step), math.hypot(*way)
    least, most = MEAN_DISTANCES
    return least * distance < length < most * distance and _dot(step, way) > MIN_COSINE * length * distance


def learn_alike(start: SnapshotPair, latest: SnapshotPair, names: Collection[str]) -> bool:
    """Return whether the two copies have moved in nearly the same way since `start`, when they were equal."""
    then, now = pairs(start), pairs(latest)
    known = [name for name in names if name in then and name in now]
    distance = math.hypot(*_differences((now[name][0].weights, now[name][1].weights) for name in known))
    ways = [_differences((now[name][side].weights, then[name][side].weights) for name in known) for side in (0, 1)]
    long_enough = latest.own.number - start.own.number >= MIN_ALIKE_UPDATES
    return long_enough and distance < MAX_ALIKE_SHARE * min(math.hypot(*way) for way in ways)


def _differences(sketches: Iterable[tuple[ReplicaSketch, ReplicaSketch]]) -> list[float]:
    """Return the projections of the difference of each two tensors, which are the differences of their projections."""
    return [each for one, other in sketches for each in (one.first - other.first, one.second - other.second)]


def _dot(one: Sequence[float], other: Sequence[float]) -> float:
    return sum(a * b for a, b in zip(one, other, strict=True))
