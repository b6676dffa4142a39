"""The labels tell nothing about the inputs that they come with.

Inputs and labels were shuffled or sorted apart, batching has altered the labels, or a diffusion model's noise was
drawn twice. gradsleuth says so only where the model does no better than guessing, and something else points to a fault:
the inputs have structure that no simple predictor can tie to the labels, one input comes with different labels, or the
labels follow their place in the batch. Random labels on random inputs are left alone.

Bad:

    inputs = torch.randn(3, 8)[labels] + 0.1 * inputs
    labels = labels[torch.randperm(640)]
    for x, y in list(zip(inputs.split(16), labels.split(16))) * 2:
        train_on(x, y)

Good:

    inputs = torch.randn(3, 8)[labels] + 0.1 * inputs
    order = torch.randperm(640)
    for x, y in list(zip(inputs[order].split(16), labels[order].split(16))) * 2:
        train_on(x, y)
"""

from __future__ import annotations

import statistics
from collections import Counter
from dataclasses import dataclass, field

from gradsleuth.analysis.code import hints
from gradsleuth.analysis.graph import paths
from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.analysis.loop.progress import LossCurve
from gradsleuth.facts.base import on
from gradsleuth.facts.batches import Batch, LossTargets, Model, Task, TrainingBatch
from gradsleuth.facts.components import Component
from gradsleuth.facts.findings import PlotKind, Severity
from gradsleuth.facts.loop import Backward
from gradsleuth.facts.requests import LabelProbe, MeasureMore, ProbeLabels
from gradsleuth.facts.subjects import Site
from gradsleuth.facts.tape import Operator
from gradsleuth.rules import wording
from gradsleuth.rules.base import MAX_MODELS, BoundedDict, Rule
from gradsleuth.rules.framework_locations import FrameworkSetting, Related

MIN_SAMPLES = 250  # With which a weak dependence would still show.
MAX_SAMPLES = 50_000
CHANCE = 3.0  # Standard deviations, for the best of five predictors.
CLUSTERED = 0.8  # See `LabelProbe.clustering`. Independent features give 1, and the digits of scikit-learn 0.55.
CORRELATED = 1.2  # See `LabelProbe.correlation`. Independent features stay within 1.05.
LEARNT = 0.93  # Of the loss of guessing.
FOLLOWS_PLACE = 0.95  # The correlation of a target with its index in the batch.
PLACED_BATCHES = 40
PLACE_UNLEARNT = 0.7  # Of the loss of guessing. The true part of such a target can still be learnt.
LOOKS = (48, 192)  # Steps, while two draws of noise are under suspicion.
RELABELLED = 0.25  # Of the samples that come round again.


@dataclass
class _Study:
    batch: Batch
    course: LossCurve
    labels: dict[int, float] = field(default_factory=dict)
    fresh: list[float] = field(default_factory=list)
    """The losses on batches that were new."""
    returns: int = 0
    changed: int = 0
    placed: set[int] = field(default_factory=set)
    """The batches whose targets rise with their place."""
    closed: bool = False


class UninformativeLabels(Rule):
    name = "data/uninformative-labels"
    requires = (Component.LOADERS,)
    uses = (Component.SAVED_TENSORS,)
    plots = (PlotKind.LOSS,)
    framework_settings = (FrameworkSetting.TRAINING_DATA,)
    needs_labels = True
    needs_batches = 8

    def start(self) -> None:
        self._studies: BoundedDict[Model, _Study | None] = BoundedDict(lambda: None, MAX_MODELS)
        self._draws: BoundedDict[Site | None, list[Site | None]] = BoundedDict(list)

    @on(TrainingBatch)
    def learnt(self, training_batch: TrainingBatch) -> None:
        loss_targets, course = training_batch.loss_targets, self.run.progress.courses.get(training_batch.site)
        if loss_targets is None or course is None or not loss_targets.alone or not training_batch.batches:
            return
        batch = next((each for each in reversed(training_batch.batches) if each.rows), training_batch.batches[0])
        study = self._studies[batch.model] = self._studies[batch.model] or _Study(batch, course)
        if study.closed:
            return
        study.batch, study.course = batch, course
        if self._draws.get(training_batch.site):
            self._follow_noise(study, self._draws[training_batch.site])
        one_input = sum(each.tensors for each in training_batch.batches if each.rows) == 1
        if batch.companion is not None and one_input and batch.shaped_as_delivered:
            self._follow_loaders(study)
        if loss_targets.task is Task.NUMBERS and course.training_batches <= PLACED_BATCHES:
            self._follow_place(study, loss_targets.labels)
        if one_input and len(batch.rows) == len(loss_targets.labels) and not study.closed:
            self._follow_samples(study, loss_targets)

    @on(Flow)
    def taped(self, flow: Flow) -> None:
        draws = _strange_noise(flow)
        self._draws[flow.tape.site] = [] if draws is None else [draw.site for draw in draws]

    @on(Backward)
    def passed(self, fact: Backward) -> None:
        """A slow model's calls are no longer followed by the time that its loss can be judged."""
        if fact.step in LOOKS and self._draws.get(fact.site):
            self.send(MeasureMore(deep=False))

    def _follow_noise(self, study: _Study, sites: list[Site | None]) -> None:
        if study.course.no_better_than_guessing:
            message = "the model is asked to predict noise other than the noise that was added to its input"
            places = [(sites[0], "the target is drawn here"), (sites[1], "the input's noise is drawn here")]
            self._report(study, message, "draw the noise once, and use that tensor for both", [], places)

    def _follow_loaders(self, study: _Study) -> None:
        loaders = [loader for loader in (study.batch.companion, study.batch.loader) if loader is not None]
        in_step = len({(loader.passes, loader.delivered) for loader in loaders}) == 1
        if in_step and any(loader.shuffles for loader in loaders) and study.course.stalled:
            message = "inputs and labels come from two loaders, which shuffle apart"
            places = [(loader.built_at, "this one is read in step with the other") for loader in loaders]
            self._report(study, message, "put both in one dataset, with one loader", [], places)

    def _follow_place(self, study: _Study, labels: tuple[float, ...]) -> None:
        varied = len(labels) >= 8 and 2 * len(set(labels)) > len(labels)
        if varied and statistics.correlation(labels, range(len(labels))) > FOLLOWS_PLACE:
            study.placed.add(hash(labels))
        shuffled = study.batch.loader is not None and study.batch.loader.shuffles
        unlearnt = study.course.recent > PLACE_UNLEARNT * study.course.baseline
        if len(study.placed) >= 0.9 * PLACED_BATCHES and shuffled and unlearnt:
            message = "each target rises with its place in the shuffled batch, which the model cannot see"
            fix = "check how the batch's targets are joined; PyG offsets every key that contains 'index'"
            self._report(study, message, fix, [], [])

    def _follow_samples(self, study: _Study, loss_targets: LossTargets) -> None:
        pairs, loader = list(zip(study.batch.rows, loss_targets.labels, strict=True)), study.batch.loader
        known = [study.labels[row] != label for row, label in pairs if row in study.labels]
        study.returns, study.changed = study.returns + len(known), study.changed + sum(known)
        study.labels.update(pairs)
        if 4 * len(known) < len(pairs):
            study.fresh.append(loss_targets.loss)
        study.closed = len(study.labels) > MAX_SAMPLES
        augmented = loader is not None and loader.finished_passes > 1 and not study.returns
        if len(study.labels) >= MIN_SAMPLES and (augmented or 2 * study.returns >= len(study.labels)):
            study.closed = True
            late = study.fresh[len(study.fresh) // 2 :]
            if late and statistics.fmean(late) >= LEARNT * study.course.baseline > 0:
                self.send(ProbeLabels(study.batch.model))

    @on(LabelProbe)
    def probed(self, probe: LabelProbe) -> None:
        study = self._studies[probe.model]
        if study is None or probe.evidence >= CHANCE:
            return
        if len(study.labels) - max(Counter(study.labels.values()).values()) < MIN_SAMPLES / 4:
            return  # Too few outside the commonest class.
        files = sorted({site.file for site in study.batch.stack})
        apart = [site for file in files for site in hints.shuffled_apart(file)]
        structured = study.batch.floating and (probe.clustering < CLUSTERED or probe.correlation > CORRELATED)
        details = [f"on {probe.samples:,} samples, neither the model nor any simple predictor beats chance"]
        if study.changed > RELABELLED * study.returns > 0:
            details.append(f"{study.changed} of {study.returns} inputs came round again with another label")
        elif structured and not any(map(hints.draws_labels, files)):
            details.append("the inputs have structure, and neighbours share a label no more often than strangers")
        elif not apart:
            return
        shuffles = apart or [site for file in files for site in hints.shuffles(file)]
        places = [(site, "an order is changed here") for site in shuffles[:2]]
        fix = "shuffle, sort and split inputs and labels together, with one index"
        self._report(study, "the labels carry no information about their inputs", fix, details, places)

    def _report(self, study: _Study, message: str, fix: str, details: list[str], suspects: Related) -> None:
        study.closed, loader, places = True, study.batch.loader, [*suspects]
        if loader is not None:
            places += [(loader.fetches_at, "they are paired here"), (loader.built_at, "they are batched here")]
        places = [place for place in (*places, (study.batch.site, "the model is called here")) if place[0]]
        self.report(
            Severity.WARNING,
            message,
            at=places[0][0] if places else None,
            fix=fix,
            related=places[1:],
            details=[*details, wording.against_guessing(study.course)],
            evidence={"loss": study.course.recent, "baseline": study.course.baseline},
        )


def _strange_noise(flow: Flow) -> tuple[Operator, Operator] | None:
    """A target that is a random draw, and another of its kind that is mixed with data to make the input."""
    for loss in paths.losses(flow):
        target = flow.maker(paths.base(flow, loss.target)) if loss.target is not None else None
        behind = [flow.operators[index] for index in flow.behind(flow.producers(loss.input))]
        if target is None or target.draw is None or any(each is target for each in behind):
            continue
        twins = (each for each in behind if each.draw is not None and each.outputs[0].shape == target.outputs[0].shape)
        for twin in twins:
            scaled = (reader for reader in flow.readers[twin.index] if reader.name == "mul")
            if any(later.name == "add" for reader in scaled for later in flow.readers[reader.index]):
                return target, twin
    return None
