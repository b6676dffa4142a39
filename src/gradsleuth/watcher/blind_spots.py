"""The rules that cannot be trusted to speak once a part of capture is lost, to an error or to a release of PyTorch."""

from __future__ import annotations

from collections.abc import Mapping

from gradsleuth.rules.contract import Rule

_LABELS = ("data/evaluated-on-training", "data/sorted-by-class", "data/uninformative-labels")
_CENSUS = ("graphs-kept", "growth", "reference-cycle", "state-not-detached", "view-pins-storage")

UNHEARD: dict[str, tuple[str, ...]] = {
    "tape": ("kernel/miscompiled",),  # And every rule that needs tapes or the audit.
    "kernel audit": ("kernel/",),
    "compiled regions": ("kernel/miscompiled",),
    "saved tensors": ("numerics/born", "numerics/in-the-data", "gradient/changed-in-place", *_LABELS),
    "seeds": ("data/reseeded",),
    "memory": (*(f"memory/{name}" for name in _CENSUS), "memory/evaluation-builds-graphs"),
    "memory gauge": ("memory/out-of-memory",),
    "hooks": ("memory/hooks-pile-up",),
    "timing": ("device/starving-loader",),
    "crashes": (
        "gradient/backward-twice",
        "gradient/changed-in-place",
        "data/index-out-of-range",
        "device/mixed-devices",
        "device/state-left-behind",
    ),
    "ranks": tuple(f"distributed/{name}" for name in ("replicas", "hang", "same", "straggler", "unused")),
    "FSDP wrapping": ("distributed/fsdp-mixed-unit", "distributed/fsdp-unties", "distributed/fsdp-wasted"),
}
"""By the start of their names. They miss some of their evidence, and what they do find still holds."""

MISLED: dict[str, tuple[str, ...]] = {
    "clipping": ("loop/clip-", "gradient/exploding", "distributed/fsdp-local-clip"),
    "loaders": (
        *_LABELS,
        "data/changed-in-place",
        "data/repeated-batch",
        "data/reseeded",
        "data/workers-share-seed",
        "model/samples-mix",
        "device/starving-loader",
        "distributed/same-batches",
        "distributed/epoch-not-set",
    ),
}
"""These would take what is not seen for something that did not happen, so they are switched off."""


def is_known(part: str) -> bool:
    return part in UNHEARD or part in MISLED


def is_misled(rule: Rule, part: str) -> bool:
    return rule.name.startswith(MISLED.get(part, ()))


def reason(rule: Rule, lost: Mapping[str, str]) -> str | None:
    """`lost` says of each lost part why it is."""
    for part, why in lost.items():
        on_tapes = part == "tape" and (rule.needs_tapes or rule.needs_audit)
        if on_tapes or is_misled(rule, part) or rule.name.startswith(UNHEARD.get(part, ())):
            return why
    return None
