"""List the points that the fuses run, and make one of them fail."""

import contextlib
import functools
import json

import pytest
import torch.distributed as dist
from ranks import run_in_group

from gradsleuth.capture.control.bus import Subscribers
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.tape import exactness
from gradsleuth.rules import catalogue


def name_of(function):
    while isinstance(function, functools.partial):
        function = function.func
    if isinstance(getattr(function, "__self__", None), ErrorBoundary):
        return None  # It only hands over to another fuse.
    return f"{function.__module__}.{function.__qualname__}".removeprefix("gradsleuth.")


@contextlib.contextmanager
def instead(replacement):
    """`replacement(part, point, call)` runs inside every fuse."""
    run = ErrorBoundary.run

    def diverted(boundary, function, *args):
        return run(boundary, replacement, boundary._part, name_of(function), functools.partial(function, *args))

    def deliver(subscribers, facts):
        """The event bus has `ErrorBoundary.run` written out, so its handlers would otherwise not be reached."""
        for fact in facts:
            for boundary, handler in subscribers._handlers.get(type(fact), ()):
                facts += boundary.run(handler, fact) or ()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ErrorBoundary, "run", diverted)
        patch.setattr(Subscribers, "deliver", deliver)
        yield


def failing(target, error, *, afterwards):
    """It fails once, in place of its work or else after it, so that what it returns is lost."""
    raised = []

    def replacement(part, point, call):
        if (part, point) != target or raised:
            return call()
        raised.append(point)
        if afterwards:
            call()
        raise error("injected")

    return raised, instead(replacement)


@contextlib.contextmanager
def listing():
    """Gives the set of each part and point that runs."""
    found = set()
    with instead(lambda part, point, call: found.add((part, point)) or call()):
        yield found


def capture_points(found):
    # Stepping aside is itself what keeps the result the same, so nothing can stand in for it.
    return sorted((part, point) for part, point in found if point and part not in (*catalogue.rules(), exactness.PART))


def on_one_rank(rank, world, codes):
    """For `ranks.launch`. Each point of capture fails on one rank, in the first of the programs to reach it.

    Gives for each the point, whether it failed here, and this rank's outcomes when unwatched and with the failure.
    """
    trials, tried = [], set()
    for code in codes:
        unwatched = run_in_group(code, rank, world, None)
        with listing() as found:
            run_in_group(code, rank, world, {})
        # The ranks must agree on the list, and a point may be reached on one of them alone.
        store = dist.FileStore(f"points-{codes.index(code)}", world)
        store.set(str(rank), json.dumps(capture_points(found)))
        reached = {tuple(target): each for each in range(world) for target in json.loads(store.get(str(each)))}
        for number, target in enumerate(sorted(reached.keys() - tried)):
            tried.add(target)
            raised, injection = failing(target, ZeroDivisionError, afterwards=number % 2)
            with injection if rank == reached[target] else contextlib.nullcontext():
                outcome = run_in_group(code, rank, world, {})
            trials.append((target, bool(raised), unwatched, outcome))
    return trials
