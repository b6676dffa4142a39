"""The program raised an error because tensors on two devices met in one operator.

The finding names the tensor that was left behind, and the line that it came from. Three mistakes are common.
`pin_memory=True` only makes a later copy faster, and the batch stays on the host (the CPU). `model.to()` moves
parameters and buffers, but no other attribute. `tensor.to()` returns a copy, and leaves the tensor where it is.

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

import ast
import collections
from typing import NamedTuple

from gradsleuth.analysis.code import operands, source
from gradsleuth.facts.crashes import Crash, MixedDevices, Variable, VariableKind
from gradsleuth.rules import wording
from gradsleuth.rules.base import Component, Parameter, Related, Severity, Site, on
from gradsleuth.rules.device.accelerator import AcceleratorRule

PINNING = "pinning memory does not move a tensor: it only makes the copy faster"
_UNNAMED = "a tensor that this line makes is on the default device"


class _Cause(NamedTuple):
    name: str
    at: Site | None
    fix: str
    related: Related = ()
    details: tuple[str, ...] = ()


class MixedDevicesRule(AcceleratorRule):
    name = "device/mixed-devices"
    uses = (Component.CRASHES,)

    def why_passed(self) -> str | None:
        return "no operator raised an error about tensors on two devices"

    @on(MixedDevices)
    def on_mixed_devices(self, fact: MixedDevices) -> None:
        crash = fact.crash
        name, misplaced, other_device = _misplaced(crash)
        cause = _Cause(name, misplaced.made_at if misplaced else None, "make the tensor with device=...")
        if misplaced and misplaced.parameter is not None and misplaced.parameter.declared:
            cause = _parameter_cause(fact, misplaced.parameter)
        elif misplaced and (origin := _origin(crash, misplaced)):
            cause = _tensor_cause(crash, origin, misplaced)
        what = f"{cause.name} is on {misplaced.device}" if misplaced else _UNNAMED
        met = [(frame.site, "the two devices meet here") for frame in crash.user_frames[:1]]
        shape = wording.shape(misplaced.shape) if misplaced else "unknown"
        default = f"the tensor's shape is {shape}" if misplaced else "no variable on this line is on the wrong device"
        self.report(
            Severity.ERROR,
            f"{what}, and meets a tensor on {other_device}" if other_device else what,
            at=cause.at or crash.site,
            fix=cause.fix,
            related=[*met, *cause.related, (fact.moved_at, "the model is moved here")],
            details=cause.details or [default],
            evidence={"shape": shape, "device": misplaced.device if misplaced else None, "other_device": other_device},
        )


def _parameter_cause(fact: MixedDevices, parameter: Parameter) -> _Cause:
    if parameter.unregistered:
        why = f"{parameter.name} is kept in a plain list or dict, which the model's .to() does not move"
        fix = "use nn.ModuleList or nn.ModuleDict"
    elif parameter.made_in_forward:
        why, fix = "its layer is made during the forward pass", "make the layer in __init__"
    else:
        late = "its layer was made after the move, or is not part of the module that was moved"
        why = late if fact.moved_at else "no module was ever moved"
        fix = "call .to(device) on the model once it is complete, before building the optimizer"
    return _Cause(parameter.name, parameter.made_at, fix, _model_definition(fact.crash), (why,))


def _tensor_cause(crash: Crash, origin: operands.VariableOrigin, misplaced: Variable) -> _Cause:
    binding, frame, name = origin.binding, origin.frame, origin.name
    at, fix = binding.site if binding else misplaced.made_at, f"move it: {name} = {name}.to(device)"
    related: list[tuple[Site | None, str]] = []
    details = []
    read = operands.names_read([binding.value]) if binding else []
    loaders = {path: held for path, held in frame.variables.items() if held.kind is VariableKind.LOADER}
    if binding is not None and (binding.in_loop_head or "next" in read):
        path = next((each for each in read if each in loaders), None)
        frames = crash.user_frames
        built = operands.trace(path, frames[frames.index(frame) :], bool) if path else None
        pinned = loaders[path].pinned if path else "pin_memory=True" in source.line(binding.site)
        details.append(f"{name} comes from {path or 'this loop'}, which leaves each batch on the host")
        details += [f"the dataloader has pin_memory=True, and {PINNING}"] if pinned else []
        related.append((built.binding.site if built and built.binding else None, "the dataloader is built here"))
    elif "pin_memory" in source.line(at):
        details.append(PINNING)
    elif misplaced.is_buffer and "." in name:
        owner = name.rpartition(".")[0]
        # A function sees the binding that is in force where it is called.
        bindings = (operands.latest_binding(owner, each.site) for each in crash.user_frames[::-1])
        made = next(filter(None, bindings), None)
        details.append(f"{name} is a buffer of {owner}, which was not moved; a loss with weights is a module too")
        at, fix = made.site if made else at, f"move the module: {owner}.to(device)"
    elif "." in name:
        details.append(f"{name} is a plain attribute, and a module's .to() moves only parameters and buffers")
        fix = "make it with register_buffer(), or move it yourself"
    if ignored := _ignored_move(name, frame.site):
        related = [(at, "the tensor comes from here")]
        at, fix = ignored, f"keep the result: {name} = {name}.to(device)"
        details.append("a tensor's .to() returns a copy, and this line throws it away")
    return _Cause(name, at, fix, related, tuple(details))


def _misplaced(crash: Crash) -> tuple[str, Variable | None, str]:
    """Return the name and value of the innermost operand on the host or the rarer device, and the other device."""
    other_device = ""
    for frame in crash.frames:
        held = operands.tensors(frame, strict="indices should be" not in crash.message)
        counts = collections.Counter(each.device for each in held.values() if each.shape or each.device != "cpu")
        devices = sorted(counts, key=lambda device: (device != "cpu", counts[device]))
        other_device = other_device or next((device for device in devices[::-1] if device != "cpu"), "")
        if len(devices) > 1 or (devices == ["cpu"] and frame.by_user):
            name = next(name for name, each in held.items() if each.device == devices[0] and each.shape)
            return name, held[name], other_device
        if frame.by_user:
            break
    return "", None, other_device


def _origin(crash: Crash, misplaced: Variable) -> operands.VariableOrigin | None:
    """Trace the tensor back from the user's innermost line. If it has no name there, trace another on its device."""
    frames = crash.user_frames
    if not frames:
        return None

    def left_behind(held: Variable) -> bool:
        return held.device == misplaced.device and bool(held.shape)

    on_the_line = {name: held for name, held in operands.tensors(frames[0]).items() if left_behind(held)}
    variables = (*on_the_line.items(), *frames[0].variables.items())
    same = [name for name, held in variables if held.storage == misplaced.storage]
    names = [*same[:1], *on_the_line]
    return operands.trace(names[0], frames, left_behind) if names else None


def _model_definition(crash: Crash) -> Related:
    """Return the line that assigns the outermost running module to its variable."""
    for frame in crash.user_frames[::-1]:
        for name in operands.names_read(operands.expressions(frame.site)):
            binding = operands.latest_binding(name, frame.site)
            if binding is not None and name in frame.variables and frame.variables[name].kind is VariableKind.MODULE:
                return [(binding.site, "the model is built here")]
    return []


def _ignored_move(name: str, site: Site) -> Site | None:
    """Return the line in the same scope that calls `name.to()` or `name.cuda()` and discards the result."""
    for value in (node.value for node in operands.scope(site) if isinstance(node, ast.Expr)):
        for call in value.elts if isinstance(value, ast.Tuple) else [value]:
            func = call.func if isinstance(call, ast.Call) else None
            if isinstance(func, ast.Attribute) and func.attr in ("to", "cuda") and ast.unparse(func.value) == name:
                return Site(site.file, call.lineno)
    return None
