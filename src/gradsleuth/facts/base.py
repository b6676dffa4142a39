"""The base class of all facts, and the decorator with which a method subscribes to them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar


class Fact:
    """Something that was observed in the run, or derived from it. A fact is plain data and holds no tensor."""

    __slots__ = ()


Handler = Callable[[Any], Sequence[Fact] | None]
"""A handler receives one fact. It may return facts that follow from it, which are then delivered too."""

Method = TypeVar("Method", bound=Callable[..., Sequence[Fact] | None])


def on(*kinds: type[Fact]) -> Callable[[Method], Method]:
    """Mark a method as the handler for facts of exactly these types."""

    def mark(method: Method) -> Method:
        vars(method)["handles"] = kinds
        return method

    return mark


def handlers(subscriber: object) -> Iterator[tuple[type[Fact], Handler]]:
    """Yield each type of fact that `subscriber` handles, with the bound method, in the order of their definition."""
    members = {name: member for kind in type(subscriber).__mro__[::-1] for name, member in vars(kind).items()}
    for name, member in members.items():
        for kind in getattr(member, "handles", ()):
            yield kind, getattr(subscriber, name)
