"""The program raised, because tensors on two devices met in one operator.

This names the one that was left behind, and the line that it came from. `pin_memory=True` only makes a later copy
faster: the batch stays on the host. `model.to()` moves parameters and buffers, and no other attribute.
`tensor.to()` returns a copy, and leaves the tensor where it is.

Bad:

    model.to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    data = torch.utils.data.TensorDataset(inputs, labels)
    for x, y in torch.utils.data.DataLoader(data, 16, pin_memory=True):
        train_on(x, y)

Good:

    model.to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    data = torch.utils.data.TensorDataset(inputs, labels)
    for x, y in torch.utils.data.DataLoader(data, 16, pin_memory=True):
        train_on(x.to(device), y.to(device))
"""

from __future__ import annotations

import ast
import collections

from gradsleuth.analysis.code import operands, source
from gradsleuth.facts.base import on
from gradsleuth.facts.components import Component
from gradsleuth.facts.crashes import Crash, MixedDevices, Variable, VariableKind
from gradsleuth.facts.findings import Severity
from gradsleuth.facts.subjects import Parameter, Site
from gradsleuth.rules import wording
from gradsleuth.rules.base import Rule
from gradsleuth.rules.framework_locations import Related

PINNING = "pinning memory does not move it: it only makes the copy faster"


class MixedDevicesRule(Rule):
    name = "device/mixed-devices"
    uses = (Component.CRASHES,)

    @on(MixedDevices)
    def crashed(self, fact: MixedDevices) -> None:
        crash = fact.crash
        name, stray, wanted = _stray(crash)
        origin = _origin(crash, stray) if stray is not None else None
        if stray is not None and stray.parameter is not None and stray.parameter.declared:
            self._parameter(fact, stray.parameter, stray, wanted)
        elif stray is not None and origin is not None:
            self._tensor(fact, origin, stray, wanted)
        else:
            what = f"{name} is on {stray.device}" if stray else "a tensor that this line makes is on the default device"
            self._report(fact, what, stray, wanted, stray.made_at if stray else None, "make it with device=...", [], [])

    def _parameter(self, fact: MixedDevices, parameter: Parameter, stray: Variable, wanted: str) -> None:
        if parameter.unregistered:
            why, fix = (
                "it is kept in a plain list or dict, where .to() does not look",
                "use nn.ModuleList or nn.ModuleDict",
            )
        elif parameter.made_in_forward:
            why, fix = "its layer is made during the forward pass", "make the layer in __init__"
        else:
            why = "its layer was made after the move, or is no part of what was moved" if fact.moved_at else ""
            fix = "call .to(device) on the model once it is complete, before building the optimizer"
        what = f"{parameter.name} is on {stray.device}"
        self._report(
            fact, what, stray, wanted, parameter.made_at, fix, _models(fact.crash), [why or "no module was ever moved"]
        )

    def _tensor(self, fact: MixedDevices, origin: operands.VariableOrigin, stray: Variable, wanted: str) -> None:
        binding, frame, name = origin.binding, origin.frame, origin.name
        at, fix = binding.site if binding else stray.made_at, f"move it: {name} = {name}.to(device)"
        related: list[tuple[Site | None, str]] = []
        details = []
        read = operands.mentioned([binding.value]) if binding else []
        loaders = {path: held for path, held in frame.variables.items() if held.kind is VariableKind.LOADER}
        if binding is not None and (binding.in_loop_head or "next" in read):
            path = next((each for each in read if each in loaders), None)
            built = (
                operands.trace(path, fact.crash.user_frames[fact.crash.user_frames.index(frame) :], bool)
                if path
                else None
            )
            pinned = loaders[path].pinned if path else "pin_memory=True" in source.line(binding.site)
            details.append(f"it comes from {path or 'this loop'}, which leaves each batch on the host")
            details += [f"the loader has pin_memory=True, and {PINNING}"] if pinned else []
            related.append((built.binding.site if built and built.binding else None, "the loader is built here"))
        elif "pin_memory" in source.line(at):
            details.append(PINNING)
        elif stray.is_buffer and "." in name:
            owner = name.rpartition(".")[0]
            # A function sees the binding that is in force where it is called.
            bindings = (operands.latest_binding(owner, each.site) for each in fact.crash.user_frames[::-1])
            made = next(filter(None, bindings), None)
            details.append(f"it is a buffer of {owner}, which was not moved; a loss with weights is a module too")
            at, fix = made.site if made else at, f"move the module: {owner}.to(device)"
        elif "." in name:
            details.append("it is a plain attribute, and a module's .to() moves only parameters and buffers")
            fix = "make it with register_buffer(), or move it yourself"
        ignored = _ignored_move(name, frame.site)
        if ignored is not None:
            related, at, fix = [(at, "it comes from here")], ignored, f"keep the result: {name} = {name}.to(device)"
            details.append("a tensor's .to() returns a copy, and this line throws it away")
        self._report(fact, f"{name} is on {stray.device}", stray, wanted, at, fix, related, details)

    def _report(
        self,
        fact: MixedDevices,
        what: str,
        stray: Variable | None,
        wanted: str,
        at: Site | None,
        fix: str,
        related: Related,
        details: list[str],
    ) -> None:
        met = [(frame.site, "it meets the other device here") for frame in fact.crash.user_frames[:1]]
        shape = wording.shape(stray.shape) if stray else "unknown"
        self.report(
            Severity.ERROR,
            f"{what}, and meets a tensor on {wanted}" if wanted else what,
            at=at or fact.crash.site,
            fix=fix,
            related=[*met, *related, (fact.moved_at, "the model is moved here")],
            details=details
            or [f"its shape is {shape}" if stray else "no variable on this line is on the wrong device"],
            evidence={"shape": shape, "device": stray.device if stray else None, "other_device": wanted},
        )


def _stray(crash: Crash) -> tuple[str, Variable | None, str]:
    """The innermost operand on the host, or else on the rarer device; and the other device."""
    wanted = ""
    for frame in crash.frames:
        held = operands.tensors(frame, strict="indices should be" not in crash.message)
        counts = collections.Counter(each.device for each in held.values() if each.shape or each.device != "cpu")
        devices = sorted(counts, key=lambda device: (device != "cpu", counts[device]))
        wanted = wanted or next((device for device in devices[::-1] if device != "cpu"), "")
        if len(devices) > 1 or (devices == ["cpu"] and frame.by_user):
            name = next(name for name, each in held.items() if each.device == devices[0] and each.shape)
            return name, held[name], wanted
        if frame.by_user:
            break
    return "", None, wanted


def _origin(crash: Crash, stray: Variable) -> operands.VariableOrigin | None:
    """From the innermost line of the user's: the same tensor if it has a name there, or else one on its device."""
    frames = crash.user_frames
    if not frames:
        return None

    def left_behind(held: Variable) -> bool:
        return held.device == stray.device and bool(held.shape)

    on_the_line = {name: held for name, held in operands.tensors(frames[0]).items() if left_behind(held)}
    same = [
        name for name, held in (*on_the_line.items(), *frames[0].variables.items()) if held.storage == stray.storage
    ]
    names = [*same[:1], *on_the_line]
    return operands.trace(names[0], frames, left_behind) if names else None


def _models(crash: Crash) -> Related:
    """Where the outermost module that is running gets its name."""
    for frame in crash.user_frames[::-1]:
        for name in operands.mentioned(operands.parts(frame.site)):
            binding = operands.latest_binding(name, frame.site)
            if binding is not None and name in frame.variables and frame.variables[name].kind is VariableKind.MODULE:
                return [(binding.site, "the model is built here")]
    return []


def _ignored_move(name: str, site: Site) -> Site | None:
    for node in operands.scope(site):
        values = [node.value] if isinstance(node, ast.Expr) else []
        for call in values[0].elts if values and isinstance(values[0], ast.Tuple) else values:
            function = call.func if isinstance(call, ast.Call) else None
            if (
                isinstance(function, ast.Attribute)
                and function.attr in ("to", "cuda")
                and ast.unparse(function.value) == name
            ):
                return Site(site.file, call.lineno)
    return None
