"""`load_state_dict(strict=False)` silently skips weights that the checkpoint holds.

The checkpoint's keys carry a prefix such as `module.`, a part of the model has been renamed, or the weights are nested
one level down in the checkpoint. The rule looks for unused entries that have the shapes of the missing weights, so it
does not report a new head, an adapter, or loading only a backbone. An old head under another name may fit a new head
by chance. Such a match is only a note, unless the skipped layers turn out to feed layers that were loaded.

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

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from gradsleuth.analysis.graph import paths
from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.facts.loop import KeysMatched, WeightsLoaded
from gradsleuth.rules.base import MAX_MODELS, BoundedDict, Rule, Severity, Site, on

HEAD_LAYERS = 2  # A head has at most this many weight matrices. A larger part does not fit by chance.
MAX_COMPARED = 256  # This many missing keys are compared with the unused keys, in search of a prefix.


@dataclass
class _Load:
    fact: KeysMatched
    skipped: dict[str, str | None]
    """The missing keys that have not been loaded since, each with the unused key that fits it."""
    certain: bool


class WeightsNotLoaded(Rule):
    name = "model/weights-not-loaded"
    examines = "load_state_dict() call"
    if_absent = "the program's own code does not call load_state_dict() on a model"

    def start(self) -> None:
        self._loads: BoundedDict[Site | None, _Load | None] = BoundedDict(lambda: None, MAX_MODELS)

    @on(WeightsLoaded)
    def on_weights_loaded(self, fact: WeightsLoaded) -> None:
        """Withdraw the finding for weights that are loaded again. A program may try several spellings of the keys."""
        loaded = set(() if fact.onto_itself else fact.parameters)
        for site, load in list(self._loads.items()):
            if load is None or loaded.isdisjoint(load.fact.missing[key] for key in load.skipped):
                continue
            left = {key: unused for key, unused in load.skipped.items() if load.fact.missing[key] not in loaded}
            load.skipped = {key: unused for key, unused in left.items() if unused is not None}
            if not any(len(load.fact.missing[key].shape) > 1 for key in load.skipped):
                del self._loads[site]
                self.withdraw(site)

    @on(KeysMatched)
    def on_keys_matched(self, fact: KeysMatched) -> None:
        self.examined()
        if not fact.missing:
            return
        respelled, renamed = _respelled(fact), _renamed(fact)
        nothing = not fact.loaded and len(fact.unused) == fact.entries
        skipped: dict[str, str | None] = {**dict.fromkeys(fact.missing if nothing else ()), **renamed, **respelled}
        if skipped:
            large = sum(len(fact.missing[key].shape) > 1 for key in renamed) > HEAD_LAYERS
            load = self._loads[fact.site] = _Load(fact, skipped, nothing or large or bool(respelled))
            self._report(load)
        elif fact.unused and not any(shape is not None for shape in fact.unused.values()) and len(fact.unused) > 2:
            self.decline("a checkpoint's unused entries could not be read as tensors; pass a plain dict of tensors")

    @on(Flow)
    def on_flow(self, flow: Flow) -> None:
        """A new head comes after the layers that were loaded, and so a skipped layer that feeds them is not one."""
        for load in (each for each in self._loads.values() if each is not None and not each.certain):
            skipped, loaded = {load.fact.missing[key] for key in load.skipped}, set(load.fact.loaded.values())
            first = next((o for o in flow.path if any(value.parameter in skipped for value in o.inputs)), None)
            fed = (flow.operators[index] for index in (flow.ahead(first.index) if first else ()))
            if any(paths.base(flow, value).parameter in loaded for operator in fed for value in operator.inputs):
                load.certain = True
                self._report(load)

    def _report(self, load: _Load) -> None:
        fact = load.fact
        fitting = {key: unused for key, unused in load.skipped.items() if unused is not None}
        total = len(fact.loaded) + len(fact.missing)
        details = [f"none of the checkpoint's {fact.entries} keys is one of the model's"]
        if fitting:
            expected, offered = next(iter(fitting.items()))
            details = [
                f"the model expects '{expected}', and the checkpoint has '{offered}'",
                f"{len(fitting)} unused entries have the shapes of missing ones",
            ]
        if not load.certain:
            details.append("this is right if these layers are a new head, which is meant to start afresh")
        self.report(
            Severity.WARNING if load.certain else Severity.NOTE,
            f"load_state_dict() loaded {len(fact.loaded) or 'none'} of the model's {total} parameter tensors",
            at=fact.site,
            fix="make the keys match, and check the missing_keys and unexpected_keys that the call returns",
            parameters=[fact.missing[key] for key in load.skipped],
            details=details if fact.entries else ["the checkpoint is empty"],
            evidence={"loaded": len(fact.loaded), "missing": len(fact.missing), "unused": len(fact.unused)},
        )


def _respelled(fact: KeysMatched) -> dict[str, str]:
    """Pair missing keys with unused ones of the same shape that differ only by a wrapper, or in their last part."""
    by_shape = defaultdict(list)
    for key, shape in fact.unused.items():
        by_shape[shape].append(key.split("."))
    pairs = {}
    for key, parameter in list(fact.missing.items())[:MAX_COMPARED]:
        parts = key.split(".")
        for other in by_shape[parameter.shape]:
            shorter, longer = sorted((parts, other), key=len)
            rest = iter(longer)
            # The scale of one normalisation fits any other of its width, so a vector proves nothing about a wrapper.
            wrapped = len(parameter.shape) > 1 and all(part in rest for part in shorter)
            if wrapped or (len(parts) > 1 and parts[:-1] == other[:-1]):
                pairs[key] = ".".join(other)
                break
    return pairs


def _renamed(fact: KeysMatched) -> dict[str, str]:
    """Pair the keys of each missing part of the model with those of an unused part that has all of its shapes."""
    matched = {key.rsplit(".", depth)[0] for key in fact.loaded for depth in range(1, key.count(".") + 1)}
    unused = [(keys, Counter(fact.unused[key] for key in keys)) for keys in _parts(fact.unused, matched)]
    pairs: dict[str, str] = {}
    for keys in _parts(fact.missing, matched):
        shapes = Counter[tuple[int, ...] | None](fact.missing[key].shape for key in keys)
        fitting = next((part for part in unused if shapes <= part[1]), None)
        if fitting is not None and any(shape and len(shape) > 1 for shape in shapes):
            unused.remove(fitting)
            spare = defaultdict(list)
            for key in reversed(fitting[0]):
                spare[fact.unused[key]].append(key)
            pairs |= {key: spare[fact.missing[key].shape].pop() for key in keys}
    return pairs


def _parts(keys: Iterable[str], matched: Collection[str]) -> list[list[str]]:
    """Group keys by the largest module in which nothing was loaded. `matched` names the modules in which some was."""
    parts = defaultdict(list)
    for key in keys:
        modules = (key.rsplit(".", depth)[0] for depth in range(key.count("."), 0, -1))
        parts[next((module for module in modules if module not in matched), key)].append(key)
    return list(parts.values())
