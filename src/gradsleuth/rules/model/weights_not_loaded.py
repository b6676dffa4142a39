"""`load_state_dict(strict=False)` loads little or nothing, and says nothing.

The checkpoint's keys carry a prefix such as `module.`, or the weights sit one level down in it. Loading only an
adapter or a backbone, or dropping an old head, is left alone: there, nothing that would fit goes unused.

Bad:

    checkpoint = {f"module.{key}": value.clone() for key, value in model.state_dict().items()}
    model.load_state_dict(checkpoint, strict=False)
    for x, y in batches:
        train_on(x, y)

Good:

    checkpoint = {key: value.clone() for key, value in model.state_dict().items() if key.startswith("0.")}
    model.load_state_dict(checkpoint, strict=False)
    for x, y in batches:
        train_on(x, y)
"""

from __future__ import annotations

import math
from collections import Counter
from weakref import WeakKeyDictionary

from gradsleuth.facts.base import on
from gradsleuth.facts.findings import Severity
from gradsleuth.facts.loop import KeysMatched, WeightsLoaded
from gradsleuth.facts.subjects import Parameter, Site
from gradsleuth.rules.base import Rule

LOST_SHARE = 0.5  # Of the weights that the checkpoint has for this model.


class WeightsNotLoaded(Rule):
    name = "model/weights-not-loaded"

    def start(self) -> None:
        self._blamed: WeakKeyDictionary[Parameter, Site | None] = WeakKeyDictionary()

    @on(WeightsLoaded)
    def loading(self, fact: WeightsLoaded) -> None:
        """A program may try one spelling of the keys after another."""
        for parameter in () if fact.onto_itself else fact.parameters:
            if parameter in self._blamed:
                self.withdraw(self._blamed.pop(parameter))

    @on(KeysMatched)
    def matched(self, fact: KeysMatched) -> None:
        spare = Counter((key.rpartition(".")[2], shape) for key, shape in fact.unused.items())
        fitting = []
        for key, parameter in fact.missing.items():
            slot = (key.rpartition(".")[2], parameter.shape)
            if spare[slot]:
                spare[slot] -= 1
                fitting.append(parameter)
        lost, loaded = _size(fitting), _size(list(fact.loaded))
        little = lost > LOST_SHARE * (lost + loaded) and (len(fitting) > 2 or _is_prefixed(fact))
        if not fact.missing or not (little if fact.loaded else len(fact.unused) == fact.entries):
            return
        victims = fitting or list(fact.missing.values())
        self._blamed.update(dict.fromkeys(victims, fact.site))
        total = len(fact.loaded) + len(fact.missing)
        offered = f"the checkpoint has '{next(iter(fact.unused))}'" if fact.unused else "the checkpoint is empty"
        self.report(
            Severity.WARNING,
            f"load_state_dict() loaded {len(fact.loaded) or 'none'} of the model's {total} parameters",
            at=fact.site,
            fix="make the keys match, and check the missing_keys and unexpected_keys that the call returns",
            parameters=victims,
            details=[
                f"the model wants '{next(iter(fact.missing))}', and {offered}",
                *([f"{len(fitting)} unused entries have the shapes of missing ones"] if fitting else []),
            ],
            evidence={"loaded": len(fact.loaded), "missing": len(fact.missing), "unused": len(fact.unused)},
        )


def _is_prefixed(fact: KeysMatched) -> bool:
    """One layer of the same shape under another name may be an old head, which is rightly dropped."""
    missing = next(iter(fact.missing))
    return any(key.endswith(missing) or missing.endswith(key) for key in fact.unused)


def _size(parameters: list[Parameter]) -> int:
    return sum(math.prod(parameter.shape) for parameter in parameters)
