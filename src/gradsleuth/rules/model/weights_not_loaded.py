"""`load_state_dict(strict=False)` silently loads few or none of the weights.

The checkpoint's keys carry a prefix such as `module.`, or the weights are nested one level down in the checkpoint. The
rule does not report loading only an adapter or a backbone, or dropping an old head, because no entry that would fit the
model goes unused in those cases.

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

import math
from collections import Counter
from weakref import WeakKeyDictionary

from gradsleuth.facts.loop import KeysMatched, WeightsLoaded
from gradsleuth.rules.base import Parameter, Rule, Severity, Site, on

LOST_FRACTION = 0.5  # A load has failed if it misses more than this fraction of the checkpoint's weights that fit.


class WeightsNotLoaded(Rule):
    name = "model/weights-not-loaded"

    def start(self) -> None:
        self._failed_at: WeakKeyDictionary[Parameter, Site | None] = WeakKeyDictionary()

    @on(WeightsLoaded)
    def on_weights_loaded(self, fact: WeightsLoaded) -> None:
        """Withdraw the finding for weights that are loaded again. A program may try several spellings of the keys."""
        for parameter in () if fact.onto_itself else fact.parameters:
            if parameter in self._failed_at:
                self.withdraw(self._failed_at.pop(parameter))

    @on(KeysMatched)
    def on_keys_matched(self, fact: KeysMatched) -> None:
        spare = Counter((key.rpartition(".")[2], shape) for key, shape in fact.unused.items())
        fitting = []
        for key, parameter in fact.missing.items():
            slot = (key.rpartition(".")[2], parameter.shape)
            if spare[slot]:
                spare[slot] -= 1
                fitting.append(parameter)
        lost, loaded = (sum(math.prod(each.shape) for each in group) for group in (fitting, fact.loaded))
        little = lost > LOST_FRACTION * (lost + loaded) and (len(fitting) > 2 or _is_prefixed(fact))
        if not fact.missing or not (little if fact.loaded else len(fact.unused) == fact.entries):
            return
        not_loaded = fitting or list(fact.missing.values())
        self._failed_at.update(dict.fromkeys(not_loaded, fact.site))
        total = len(fact.loaded) + len(fact.missing)
        offered = f"the checkpoint has '{next(iter(fact.unused))}'" if fact.unused else "the checkpoint is empty"
        self.report(
            Severity.WARNING,
            f"load_state_dict() loaded {len(fact.loaded) or 'none'} of the model's {total} parameter tensors",
            at=fact.site,
            fix="make the keys match, and check the missing_keys and unexpected_keys that the call returns",
            parameters=not_loaded,
            details=[
                f"the model expects '{next(iter(fact.missing))}', and {offered}",
                *([f"{len(fitting)} unused entries have the shapes of missing ones"] if fitting else []),
            ],
            evidence={"loaded": len(fact.loaded), "missing": len(fact.missing), "unused": len(fact.unused)},
        )


def _is_prefixed(fact: KeysMatched) -> bool:
    """Return whether the first missing key and an unused key differ only by a prefix.

    Without that, one layer of the same shape under another name may be an old head, which is rightly dropped.
    """
    missing = next(iter(fact.missing))
    return any(key.endswith(missing) or missing.endswith(key) for key in fact.unused)
