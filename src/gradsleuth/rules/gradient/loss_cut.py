"""The loss is computed from the model, and its gradient cannot get back there.

`.detach()`, `.data`, `.item()`, NumPy, `torch.tensor(...)`, `argmax` and `no_grad()` all pass values on
without a graph. Setting `requires_grad` afterwards silences PyTorch's error and mends nothing. Where that error
ends the program, this names the cut, or the line that froze every parameter or switched gradients off.

Bad:

    for x, y in batches:
        optimizer.zero_grad()
        parts = [loss_fn(model(x), y), model(x).square().mean()]
        torch.tensor(parts, requires_grad=True).sum().backward()
        optimizer.step()

Good:

    for x, y in batches:
        optimizer.zero_grad()
        parts = [loss_fn(model(x), y), model(x).square().mean()]
        torch.stack(parts).sum().backward()
        optimizer.step()
"""

from __future__ import annotations

from gradsleuth.analysis.code import frameworks, source
from gradsleuth.analysis.graph import cut_lines
from gradsleuth.analysis.graph.flow import Cut, CutKind, Flow
from gradsleuth.analysis.loop.missing_gradients import UPDATES, Blame, GradientMissing, GradientRestored, blames
from gradsleuth.facts.base import on
from gradsleuth.facts.crashes import NoGraph
from gradsleuth.facts.findings import PlotKind, Severity
from gradsleuth.facts.subjects import Parameter, Site
from gradsleuth.rules import wording
from gradsleuth.rules.base import Rule
from gradsleuth.rules.framework_locations import FrameworkSetting


class LossCut(Rule):
    name = "gradient/loss-cut"
    plots = (PlotKind.GRADIENTS,)
    framework_settings = (FrameworkSetting.LOSS,)
    explains = (
        "gradient/dead-term",
        "gradient/unused-term",
        "gradient/always-zero",
        "gradient/sampling-blocks-gradient",
        "gradient/unused-parameters",
        "loop/clip-without-effect",
        "loop/cleared-before-step",
        "loop/step-without-backward",
    )
    needs_tapes = 1
    needs_updates = UPDATES

    def start(self) -> None:
        self._refused: tuple[int, dict[Parameter, Blame]] | None = None
        self._loss_at: Site | None = None

    @on(GradientMissing)
    def starved(self, fact: GradientMissing) -> None:
        if (fact.everything or fact.blame.loss_is_dead) and fact.blame.cut.kind is not CutKind.CHECKPOINT:
            proof = f"{fact.optimizer.kind} has stepped {fact.updates} times without a gradient for them"
            meant = not fact.blame.loss_is_dead and not any(p.training for p in fact.parameters)
            pretrained = not any(map(self.run.histories.is_untrained, fact.parameters))
            # A backbone may have an optimizer of its own, and wait behind no_grad() for its turn.
            waiting = not fact.blame.loss_is_dead and pretrained and fact.blame.cut.kind is CutKind.NO_GRAD
            certain = Severity.ERROR if fact.blame.loss_is_dead else Severity.WARNING
            self._report(Severity.NOTE if meant or waiting else certain, fact.blame, fact.parameters, proof)

    @on(GradientRestored)
    def fed(self, fact: GradientRestored) -> None:
        self.withdraw(fact.cut.site)

    @on(Flow)
    def taped(self, flow: Flow) -> None:
        if flow.tape.refused:
            self._refused = (self.run.step, blames(flow, self.run.histories))
        elif flow.path:
            self._loss_at = flow.path[-1].site

    @on(NoGraph)
    def crashed(self, fact: NoGraph) -> None:
        blamed = self._refused[1] if self._refused is not None and self._refused[0] == self.run.step else {}
        for blame in dict.fromkeys(blamed.values()):
            parameters = [parameter for parameter, each in blamed.items() if each is blame]
            self._report(Severity.ERROR, blame, parameters, "that is why backward() raised")
        if not blamed:
            self._infer(fact)

    def _infer(self, fact: NoGraph) -> None:
        """No tape saw the cut."""
        backward_at, whom = fact.crash.site, wording.names(fact.parameters) or "the parameters"
        disabled_at = cut_lines.switched_off(fact)
        if disabled_at is not None or not fact.grad_enabled:
            at, message = disabled_at, "gradients are switched off, so the loss has no graph"
            fix = "switch them on again for training, or limit this to the evaluation"
        elif fact.all_frozen:
            files = [frame.site.file for frame in fact.crash.user_frames]
            at = source.freeze(files, "requires_grad", calls_too=True)
            message = f"the loss has no graph, because {whom} are all frozen"
            fix = "call requires_grad_(True) on those that are to be trained, before the forward pass"
            if at is None and (at := frameworks.frozen_adapter(files)) is not None:
                fix = wording.THAW_ADAPTER
        elif (found := cut_lines.cut(fact, self._loss_at)) is not None:
            kind, spelling, at = found
            message, fix = (
                f"{wording.culprit(Cut(kind, 0, spelling, at, None))} cuts the loss off from {whom}",
                wording.REPAIRS[kind],
            )
            if kind is CutKind.REWRAP:
                message = f"the loss is a new tensor here, with no graph that leads to {whom}"
                fix += "; where there is nothing to learn from, skip the step"
        else:
            return
        self.report(
            Severity.ERROR,
            message,
            at=at or backward_at,
            fix=fix,
            related=[(backward_at, "backward() runs here")],
            parameters=fact.parameters,
            details=["that is why backward() raised; no tape saw it, so the line is inferred from the program's text"],
            evidence={"parameters": len(fact.parameters)},
        )

    def _report(self, severity: Severity, blame: Blame, parameters: list[Parameter], proof: str) -> None:
        cut = blame.cut
        self.report(
            severity,
            f"{wording.culprit(cut)} cuts the loss off from {wording.names(parameters)}",
            at=cut.site,
            fix=wording.REPAIRS[cut.kind],
            related=[
                (cut.used_at, "the values go on without a graph"),
                (blame.backward_at, "backward() runs here"),
            ],
            parameters=parameters,
            details=[f"the loss is computed from these {len(parameters)} parameters; {proof}"],
            evidence={"operator": cut.name, "parameters": len(parameters)},
        )
