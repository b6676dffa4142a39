"""Line up one rank's resumed start with the start that went on, and build the findings of the experiments."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gradsleuth.drills import hints
from gradsleuth.facts.findings import Evidence, Finding, Picture, Severity
from gradsleuth.facts.restarts import ProgramState, SaveNotes, StartNotes, StateItem, StateKind
from gradsleuth.facts.subjects import Site
from gradsleuth.rules import reporting

MAX_NAMES = 3  # A message names at most this many variables.


class Judged(NamedTuple):
    """What became of one part of the state."""

    status: str
    detail: str = ""
    findings: Sequence[Finding] = ()


@dataclass
class RestartComparison:
    first: StartNotes
    later: StartNotes
    save: SaveNotes
    now: ProgramState
    """The state of the later start, once it has loaded whatever it loads."""
    files: Sequence[str]
    """The user's source files."""
    main: SaveNotes
    """The same save on the first rank, from which the others may take their weights and buffers."""

    @property
    def saved(self) -> ProgramState:
        """The state from which the first start went on."""
        return self.save.states[-1]

    @property
    def is_altered(self) -> bool:
        return self.first.is_altered or self.later.is_altered

    @property
    def load_at(self) -> Site | None:
        return next((each.site for each in self.later.loads), None)

    @property
    def save_at(self) -> Site | None:
        return next(iter(self.main.stack), None)

    @functools.cached_property
    def items(self) -> dict[str, StateItem]:
        return {each.key: each for each in self.now.items}

    @functools.cached_property
    def initial(self) -> dict[str, StateItem]:
        return {each.key: each for each in self.first.initial.items} if self.first.initial else {}

    @functools.cached_property
    def _at_saves(self) -> list[dict[str, StateItem]]:
        shared = (StateKind.WEIGHT, StateKind.UNTRAINED, StateKind.BUFFER)
        return [state.of_kind(*StateKind) for state in self.save.states] + [
            s.of_kind(*shared) for s in self.main.states
        ]

    def changed(self, *kinds: StateKind) -> list[StateItem]:
        """Return the items of these kinds that the training had changed by the time of the save."""
        items = self.saved.of_kind(*kinds).values()
        return [each for each in items if each.key not in self.initial or self.initial[each.key].digest != each.digest]

    def is_restored(self, item: StateItem) -> bool:
        now = self.items.get(item.key)
        return now is not None and any(item.key in each and now.is_like(each[item.key]) for each in self._at_saves)

    def is_afresh(self, item: StateItem) -> bool:
        now, initial = self.items.get(item.key), self.initial.get(item.key)
        return now is not None and initial is not None and now.digest == initial.digest and not self.is_restored(item)

    def lost(self, items: Iterable[StateItem]) -> list[StateItem]:
        return [each for each in items if each.key in self.items and not self.is_restored(each)]

    def defined_at(self, item: StateItem) -> Site | None:
        return item.built_at or hints.assignment(item.name, self.files)

    def holder_at(self, holder: str, item: StateItem) -> Site | None:
        """Return the line that creates the variable or the attribute which holds an item."""
        return hints.assignment(holder, self.files) or item.built_at

    def finding(
        self,
        rule: str,
        severity: Severity,
        message: str,
        *,
        at: Site | None,
        fix: str,
        details: Sequence[str],
        evidence: Evidence,
        also: Sequence[tuple[Site | None, str]] = (),
        picture: Picture | None = None,
    ) -> Finding:
        places = [(self.load_at, "the checkpoint is loaded here"), (self.save_at, "it is saved here"), *also]
        rank = [f"this was seen on rank {self.first.rank}"] if self.first.rank else []
        made = reporting.finding(
            rule,
            severity,
            message,
            at=at or self.load_at or self.save_at or self.first.step_at,
            fix=fix,
            step=self.saved.steps,
            related=places,
            details=[*details, *rank],
            evidence=evidence,
        )
        return dataclasses.replace(made, picture=picture)


def label(item: StateItem) -> str:
    """Return the user's name for an optimizer, a scheduler or a scaler, or else its class."""
    is_own = item.name and "._" not in item.name
    return f"`{item.name}`" if is_own else f"the {item.type_name} {item.kind.value}"


def listed(names: Iterable[str]) -> str:
    unique = [f"`{name}`" for name in dict.fromkeys(names)]
    if len(unique) > MAX_NAMES:
        return f"{', '.join(unique[:MAX_NAMES])} and {len(unique) - MAX_NAMES} more"
    return joined(unique)


def joined(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))
