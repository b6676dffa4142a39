"""`backward()` raised, because a tensor that the forward pass saved has since been changed in place.

PyTorch names neither the line that saved the tensor nor the line that changed it. The usual causes are `+=`, an
assignment to a slice, `inplace=True`, and an optimizer step between a forward pass and its backward pass.

Bad:

    for x, y in batches:
        hidden = torch.sigmoid(model[0](x))
        hidden += 1
        optimizer.zero_grad()
        loss_fn(model[2](hidden), y).backward()
        optimizer.step()

Good:

    for x, y in batches:
        hidden = torch.sigmoid(model[0](x))
        hidden = hidden + 1
        optimizer.zero_grad()
        loss_fn(model[2](hidden), y).backward()
        optimizer.step()
"""

import ast

from gradsleuth.analysis.code import operands, source
from gradsleuth.facts.crashes import SavedTensorChanged, UnexplainedCrash
from gradsleuth.facts.loop import Update
from gradsleuth.facts.tape import Phase
from gradsleuth.rules import wording
from gradsleuth.rules.base import MAX_MODELS, BoundedDict, Component, FrameworkSetting, Rule, Severity, Site, on


class ChangedInPlace(Rule):
    name = "gradient/changed-in-place"
    uses = (Component.SAVED_TENSORS, Component.CRASHES)
    framework_settings = (FrameworkSetting.LOSS,)
    explains = ("memory/graphs-kept", "memory/state-not-detached")

    def start(self) -> None:
        self._step_sites: BoundedDict[int, Site | None] = BoundedDict(lambda: None, MAX_MODELS)

    @on(Update)
    def on_update(self, fact: Update) -> None:
        self._step_sites[fact.optimizer.serial] = fact.site

    def why_passed(self) -> str | None:
        return "the program did not end with this error"

    @on(UnexplainedCrash)
    def on_unexplained_crash(self, fact: UnexplainedCrash) -> None:
        if "modified by an inplace operation" in fact.crash.message:
            self.decline("the program raised this error, and the graph node that failed could not be found")

    @on(SavedTensorChanged)
    def on_saved_tensor_changed(self, fact: SavedTensorChanged) -> None:
        failed_node, write, parameter = fact.failed_node, fact.write, fact.parameter
        names = _variable_names(fact)
        what = parameter.name if parameter else names[0] if names else f"a tensor of shape {wording.shape(fact.shape)}"
        saved_at = failed_node.site or _saving_line(fact, names)
        optimizers = parameter.optimizers if parameter else []
        stepped_at = next(filter(None, (self._step_sites.get(optimizer.serial) for optimizer in optimizers)), None)
        built_at, inferred = None, False
        if stepped_at is not None and (write is None or write.phase is Phase.OPTIMIZER):
            at, culprit = write.site if write else stepped_at, "this optimizer step"
            from_earlier_step = failed_node.step <= self.run.step
            fix = "call step() only after every backward() through this forward pass"
            fix += ", or detach what is carried over" if from_earlier_step else ", or repeat the forward pass"
        else:
            at, inferred = (write.site, False) if write else (_in_place_line(fact, names, saved_at), True)
            culprit = f"{wording.operator(write.operator)}_" if write else "this line" if at else "something"
            fix = "make a new tensor instead: x = x + y, inplace=False, or .clone() before the change"
            built_at = wording.built_at(write.within) if write and write.within and write.within.builtin else None
        details = [f"{failed_node.name} saved the tensor on {wording.line(saved_at)}, and needs its original values"]
        if inferred or failed_node.inferred:
            details.append("the lines are inferred from other steps and the source code, not observed on this step")
        self.report(
            Severity.ERROR,
            f"{culprit} changes {what} in place, before the backward pass that needs it",
            at=built_at or at or saved_at or fact.crash.site,
            fix=fix,
            related=[
                (at, "the layer runs here"),
                (saved_at, "the tensor is saved here"),
                (fact.crash.site, "this backward pass raised the error"),
            ],
            parameters=[parameter] if parameter else [],
            details=details,
            evidence={"node": failed_node.name, "shape": wording.shape(fact.shape), "inferred": inferred},
        )


def _variable_names(fact: SavedTensorChanged) -> list[str]:
    pairs = (pair for frame in fact.crash.user_frames for pair in frame.variables.items())
    return sorted({path for path, each in pairs if fact.storage is not None and each.storage == fact.storage}, key=len)


def _saving_line(fact: SavedTensorChanged, names: list[str]) -> Site | None:
    """Return the line that assigns the tensor from the failed node's function, which then saved its own result."""
    function = fact.failed_node.name.partition("Backward")[0].lower()
    found = (each for frame in fact.crash.user_frames for name in names for each in operands.bindings(name, frame.site))
    return next((each.site for each in found if function in ast.unparse(each.value).replace("_", "").lower()), None)


def _in_place_line(fact: SavedTensorChanged, names: list[str], saved_at: Site | None) -> Site | None:
    """Return the likeliest statement to have changed the tensor, preferring one that did not run on healthy steps."""
    known = {name.partition("[")[0].rpartition(".")[2] for name in names}
    saving_nodes = (node for part in operands.expressions(saved_at) for node in ast.walk(part))
    nearby = {source.last_name(node) for node in saving_nodes if isinstance(node, ast.expr)}
    ranked = []
    for file in dict.fromkeys(site.file for site in (saved_at, fact.crash.site) if site is not None):
        for node in source.all_nodes(file):
            target = _in_place_target(node)
            if target is not None:
                site, name = Site(file, target.lineno), source.last_name(target)
                same_function = source.enclosing(site, ast.FunctionDef) is source.enclosing(saved_at, ast.FunctionDef)
                if name in known or (same_function and (name in nearby or (saved_at and fact.taped_sites))):
                    distance = abs(site.line - saved_at.line) if saved_at else 0
                    ranked.append((site not in fact.taped_sites, name in known, name in nearby, -distance, site))
    return max(ranked)[-1] if ranked else None


def _in_place_target(node: ast.AST) -> ast.expr | None:
    """Return the expression that an AST node modifies in place, or None."""
    target: ast.expr | None = None
    if isinstance(node, ast.AugAssign):
        target = node.target
    elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
        target = node.value
    elif isinstance(node, ast.Call):
        method = source.last_name(node.func) or ""
        if any(each.arg == "inplace" and ast.unparse(each.value) != "False" for each in node.keywords) and node.args:
            target = node.args[0]
        elif isinstance(node.func, ast.Attribute) and method.endswith("_") and not method.endswith(("__", "grad_")):
            target = node.func.value
    while isinstance(target, ast.Subscript):
        target = target.value
    return target
