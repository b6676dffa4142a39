"""The weights are saved without statistics that training has changed, and that the model needs.

`state_dict()` leaves out plain tensor attributes and buffers with `persistent=False`, and `named_parameters()` leaves
out all buffers. A model that is loaded from such a file starts from the constructor's values, and so normalises its
inputs differently. The same happens to an agent that is saved without its `VecNormalize` or `NormalizeObservation`.

A tensor is reported if an evaluation reads it and leaves it unchanged, which rules out caches, recurrent states and
stored activations. If the program has no evaluation, only the statistics of PyTorch's own layers can be judged. The
finding for a wrapper is a note if the program reads its `obs_rms`, since it may save the statistics by hand.

Bad:

    import os
    class Centre(nn.Module):
        def __init__(self):
            super().__init__()
            self.mean = torch.zeros(8)
        def forward(self, x):
            if self.training:
                self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
            return x - self.mean
    model.insert(0, Centre())
    for x, y in batches:
        train_on(x, y)
    with torch.no_grad():
        model.eval()(torch.randn(32, 8))
    torch.save(model.state_dict(), os.devnull)

Good:

    import os
    class Centre(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(8))
        def forward(self, x):
            if self.training:
                self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
            return x - self.mean
    model.insert(0, Centre())
    for x, y in batches:
        train_on(x, y)
    with torch.no_grad():
        model.eval()(torch.randn(32, 8))
    torch.save(model.state_dict(), os.devnull)
"""

import ast

from gradsleuth.analysis.code import source
from gradsleuth.facts.checkpoints import RunningState, Saved, StatePart, WrapperPickled
from gradsleuth.facts.loop import End, Ending
from gradsleuth.rules.base import BoundedDict, Component, Rule, Severity, Site, on

MAX_STATES = 1024  # This is more than capture follows.


class StateNotSaved(Rule):
    name = "checkpoint/state-not-saved"
    examines = "save of weights"
    if_absent = "the program does not save weights after it has trained"
    requires = (Component.CHECKPOINTS,)

    def start(self) -> None:
        self._left_out: BoundedDict[RunningState, Site | None] = BoundedDict(lambda: None, MAX_STATES)
        """Each state that a save of weights lacks, with the line of the latest such save."""
        self._held: BoundedDict[RunningState, bool] = BoundedDict(bool, MAX_STATES)
        self._wrapper_is_saved = False

    @on(WrapperPickled)
    def on_wrapper_pickled(self, _: WrapperPickled) -> None:
        self._wrapper_is_saved = True

    @on(Saved)
    def on_saved(self, save: Saved) -> None:
        has_weights = save.path is not None and StatePart.WEIGHTS in save.parts
        self.examined(count=has_weights)
        for state, is_held in save.running.items():
            if is_held:
                self._held[state] = True
            elif has_weights and (not state.beside or not (save.held | save.alike).isdisjoint(state.beside)):
                self._left_out[state] = save.site

    @on(End)
    def on_end(self, fact: End) -> None:
        saves, lines = self.run.checkpoints, BoundedDict[Site | None, list[RunningState]](list)
        for state, site in self._left_out.items():
            is_saved = state in self._held or (self._wrapper_is_saved and not state.beside)
            if is_saved or not all(map(saves.is_saved, state.beside)):
                continue
            if state.is_read:
                lines[site].append(state)
            elif state.is_read is None and state.made_at is not None:
                self.decline(f"no save holds {state.name}, and no evaluation showed whether the model needs it")
        for site, states in lines.items():
            if fact.ending is not Ending.COMPLETED:
                self.decline(f"no save held {states[0].name}, but the program did not run to its end")
            elif saves.has_pickled:
                self.decline("tensors are also written with pickle, which gradsleuth does not follow")
            elif states[0].beside:
                self._report_tensors(site, [state for state in states if state.beside])
            else:
                self._report_wrapper(site, states[0])

    def _report_tensors(self, site: Site | None, states: list[RunningState]) -> None:
        first, more = states[0], f" and {len(states) - 1} more like it" * (len(states) > 1)
        is_buffer = first.kind == "a buffer"
        self.report(
            Severity.WARNING,
            f"the weights are saved without {first.name}{more}, which training has changed and evaluation uses",
            at=site,
            fix="save the model's buffers too, as state_dict() does"
            if is_buffer
            else "keep it with register_buffer(), as a persistent buffer",
            related=[(first.made_at, f"it is {first.kind}"), (first.read_at, "an evaluation reads it here")],
            parameters=first.beside,
            details=[f"it is {first.kind} that no save holds, so a loaded model gets the constructor's values"],
            evidence={"tensors": len(states)},
        )

    def _report_wrapper(self, site: Site | None, state: RunningState) -> None:
        files = {each.file for each in (site, state.made_at) if each is not None}
        is_read = any(node.attr == "obs_rms" for file in files for node in source.nodes_of(file, ast.Attribute))
        self.report(
            Severity.NOTE if is_read else Severity.WARNING,
            f"the policy is saved without the statistics with which {state.name} scales its observations",
            at=site,
            fix="save the wrapper with env.save(), and restore it with VecNormalize.load()"
            if state.name == "VecNormalize"
            else "save the wrapper's obs_rms with the weights, and restore it before the policy is used",
            related=[(state.made_at, "this wrapper gathers the statistics")],
            details=["a new wrapper starts from a mean of 0 and a variance of 1, so the policy would get other inputs"],
            evidence={"wrapper": state.name},
        )
