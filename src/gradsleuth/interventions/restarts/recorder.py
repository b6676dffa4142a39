"""Follow one start of the program: note its steps, and its state around each save. `starts.py` decides what it does."""

from __future__ import annotations

import os
import threading
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gradsleuth.capture.core import module_inspection, patches, saving, values
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.frames import user_site, user_stack
from gradsleuth.capture.core.patches import Leave, Patches, as_hook
from gradsleuth.capture.core.values import has_ranks
from gradsleuth.facts.findings import InternalError
from gradsleuth.facts.restarts import ProgramState, StartKind, StartNotes, StartPlan, StepNotes, UpdateNotes
from gradsleuth.facts.subjects import Site
from gradsleuth.interventions import eager
from gradsleuth.interventions.origins import Origins
from gradsleuth.interventions.restarts import digests, early_saves, optimizers, state
from gradsleuth.interventions.restarts.outputs import EvalCalls
from gradsleuth.interventions.restarts.samples import SeenSamples
from gradsleuth.interventions.short_run import ShortRun, is_step
from gradsleuth.record import notes as files

_WRAPPERS = ("DistributedDataParallel", "DataParallel", "OptimizedModule", "_FabricModule")


class StartRecorder:
    """Subclasses override the methods that are named `on_...`."""

    def __init__(self, plan: StartPlan, folder: Path) -> None:
        self.plan, self.folder, self.notes = plan, folder, StartNotes()
        self.patches = Patches(ErrorBoundary("the experiments on checkpoints", self._note_error))
        self.samples = SeenSamples(self.notes, lambda: len(self.notes.steps))
        self.saves_in_progress = 0
        self._optimizers, self._origins = optimizers.OptimizerStates(), Origins()
        self._short_run = ShortRun(self.patches, self._note_alteration, cuts_epochs=False)
        self._states: state.StateReader | None = None
        self._outputs: EvalCalls | None = None
        self._group: Any = None
        self._calls = threading.local()
        self._step: StepNotes | None = None
        self._latest_saved = 0
        self._rates: tuple[float, ...] = ()
        self._has_framework = False

    def on_evaluation(self) -> None:
        """This is called before each call of a model that is no part of a step."""

    def on_step(self, *, may_call_models: bool) -> None:
        """This is called on every rank as a step begins."""

    def on_backward(self) -> None:
        """This is called on every rank before each backward pass."""

    def on_save(self, stack: tuple[Site, ...]) -> None:
        """This is called as a save of weights begins."""

    def on_load(self, loaded: object, path: str | None) -> None:
        """This is called after each load of a file."""

    def known_names(self) -> list[str]:
        return []

    def install(self) -> None:
        eager.install(self.patches)
        for part in (self._optimizers, self._origins, self.samples):
            part.install(self.patches)
        self._short_run.install()
        if self.plan.hastens:
            self.notes.is_altered = True
            early_saves.install(self.patches, lambda: setattr(self, "_has_framework", True))
        saving.observe_saves(self.patches, self._before_save)
        saving.observe_loads(self.patches, self.on_load)
        self.patches.observe(nn.Module, "_call_impl", self._before_call)
        self.patches.observe(torch.autograd, "_engine_run_backward", self._before_backward)
        register_optimizer_step_pre_hook(as_hook(self._before_update, self.patches.boundary))
        register_optimizer_step_post_hook(as_hook(self._after_update, self.patches.boundary))

    @property
    def rank(self) -> int:
        return torch.distributed.get_rank() if has_ranks() else self.notes.rank

    @property
    def states(self) -> state.StateReader:
        self._states = self._states or state.StateReader(self._optimizers, self._origins, self.known_names())
        return self._states

    @property
    def outputs(self) -> EvalCalls:
        self._outputs = self._outputs or EvalCalls(self.folder, self.rank)
        return self._outputs

    def take_state(self, *, calls_models: bool) -> ProgramState:
        clock, is_first = (len(self.notes.steps), len(self.notes.updates)), self.plan.kind is StartKind.FIRST
        with patches.bypassed():
            return self.states.take(
                clock, self.outputs if calls_models else None, self._latest_saved, is_first=is_first
            )

    def forget_step(self) -> bool:
        """Take back the beginning of a step that was only a call of the model. Ranks cannot, since they have agreed."""
        self._step = self._step if has_ranks() else None
        return self._step is None

    def agree(self, *flags: bool) -> list[bool]:
        """Return for each flag whether any rank has set it. Every rank must call this."""
        if not has_ranks():
            return list(flags)
        self._group = self._group or torch.distributed.new_group(backend="gloo")
        votes = torch.tensor(flags, dtype=torch.int32, device="cpu")
        torch.distributed.all_reduce(votes, group=self._group)
        return [bool(each) for each in votes.tolist()]

    def write(self) -> None:
        self.notes.rank = self.rank
        files.write(files.own_file(self.folder, self.plan.kind.value), self.notes)

    def write_at_exit(self) -> None:
        self.notes.has_ended = True
        if self.notes.steps or self.notes.loads:
            self.write()

    def finish(self) -> None:
        """End every rank. Neither the program's loop nor its exit handlers may run, since they might save."""
        self.write()
        self.agree(True)
        os._exit(0)

    def _note_alteration(self, **_: object) -> None:
        self.notes.is_altered = True

    def _note_error(self, part: str, error: Exception) -> None:
        self.notes.error = InternalError.of(part, error)
        self.write()
        os._exit(0)

    def _before_call(self, args: list[Any], kwargs: dict[str, Any]) -> Leave | None:
        module = args[0]
        # Under DDP, Lightning makes a call of its module run `training_step`.
        is_wrapper = type(module).__name__ in _WRAPPERS or (
            "forward" in vars(module) and hasattr(module, "training_step")
        )
        if getattr(self._calls, "inside", False) or is_wrapper or values.in_backward():
            return None
        if next(module.parameters(), None) is not None:
            self._on_outermost_call(module, args[1:], kwargs)
        elif not module._modules:
            return None
        self._calls.inside = True
        return lambda _: setattr(self._calls, "inside", False)

    def _on_outermost_call(self, module: nn.Module, args: list[Any], kwargs: dict[str, Any]) -> None:
        inputs = module_inspection.tensors_of((args, kwargs))
        is_training = torch.is_grad_enabled() and module.training and any(p.requires_grad for p in module.parameters())
        if self.plan.kind is StartKind.FIRST:
            self.outputs.keep(module, args, kwargs, is_training=is_training)
        if is_training and self._step is None:
            self._begin_step(inputs, may_call_models=True)
        elif self._step is None and not (torch.is_grad_enabled() and module.training):
            self.samples.evaluated(inputs)
            self.on_evaluation()

    def _begin_step(self, inputs: list[Tensor], *, may_call_models: bool) -> None:
        notes = self.notes
        if notes.initial is None:
            notes.first_step_time, notes.step_at = time.time(), user_site()
            notes.has_tokens = bool(inputs) and not inputs[0].is_floating_point()
        self.on_step(may_call_models=may_call_models)
        self.samples.trained()
        batch = digests.of_text([*map(digests.of_tensor, inputs)]) if inputs else 0
        self._step = StepNotes(batch, digests.of_rows(inputs), None, digests.of_random_state())

    def _before_backward(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        if not is_step(kwargs):
            return
        if self._step is None:
            self._begin_step([], may_call_models=not self.states.is_sharded and self.notes.initial is not None)
        self.on_backward()
        step, self._step = self._step, None
        assert step is not None
        drew = step.random != digests.of_random_state()
        loss = values.number(args[0][0], anywhere=True)
        self.notes.steps.append(StepNotes(step.batch, step.samples, loss, step.random if drew else 0))

    def _before_update(self, optimizer: Any, *_: object) -> None:
        self._rates = optimizers.rates(optimizer)

    def _after_update(self, optimizer: Any, *_: object) -> None:
        if not self.notes.steps:  # A distributed checkpoint steps a new optimizer, to create its state.
            return
        weights = (each for group in optimizer.param_groups for each in group["params"] if each.grad is not None)
        digest = next(map(digests.of_tensor, weights), 0)
        self.notes.updates.append(UpdateNotes(self._optimizers.key(optimizer), self._rates, digest))
        if self.plan.hastens and not self._has_framework and len(self.notes.updates) == early_saves.UPDATES:
            self._short_run.cut_epochs()

    def _before_save(self, saved: object, path: str | None) -> Leave | None:
        if path is None or not self.notes.steps:
            return None
        shapes = (tuple(each.shape) for each in state.tensors_in(saved))
        if self.states.is_sharded or not self.states.shapes or any(shape in self.states.shapes for shape in shapes):
            self._latest_saved = id(saved)
            self.forget_step()
            self.notes.is_altered |= threading.current_thread() is not threading.main_thread()
            self.on_save(user_stack())
        self.saves_in_progress += 1
        return lambda _: setattr(self, "saves_in_progress", self.saves_in_progress - 1)
