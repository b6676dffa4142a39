"""Move a finding from `trainer.fit()`, where there is nothing to fix, to the line that configures the framework."""

import enum
from collections.abc import Sequence

from gradsleuth.analysis.code import frameworks
from gradsleuth.analysis.code.frameworks import Finder, called, either, given, returned_by
from gradsleuth.facts.subjects import Site

Related = Sequence[tuple[Site | None, str]]
"""Further lines to show with a finding, each with its label. An entry without a line is left out."""


class FrameworkSetting(enum.Enum):
    """Something that a program tells a framework such as Lightning, with the way to find it in the source."""

    LEARNING_RATE = given("learning_rate|lr"), "the learning rate is set here"
    SCHEDULER_INTERVAL = (
        either(given("interval"), returned_by("configure_optimizers")),
        "the scheduler's interval is chosen here",
    )
    MONITORED_METRIC = given("monitor|metric_for_best_model"), "the scheduler's metric is chosen here"
    CLIP_LIMIT = given("max_grad_norm|gradient_clip_val"), "the clipping limit is set here"
    LOSS = returned_by("training_step", "compute_loss"), "the loss is returned to the framework here"
    TRAINING_DATA = given("train_dataset|train_dataloaders"), "the data is given here"
    EVALUATION_DATA = given("eval_dataset|val_dataloaders"), "the data is given here"
    PRECISION = (
        either(given("(torch_)?dtype|precision", r"float16|half|16-true"), called("half|bfloat16")),
        "the dtype is set here",
    )
    CHECKPOINTING = (
        either(
            given("use_reentrant", "True"),
            called("gradient_checkpointing_enable"),
            given("gradient_checkpointing", "True"),
        ),
        "checkpointing is switched on here",
        True,
    )
    IGNORED_LABELS = frameworks.ignored_labels, "labels are set to be ignored here", True
    SHIFTED_LABELS = frameworks.shifted_labels, "the labels are shifted here", True

    def __init__(self, finder: Finder, label: str, decisive: bool = False) -> None:
        """A decisive setting is shown before the rule's own lines, and is shown also when the user wrote the loop."""
        self.finder, self.label, self.decisive = finder, label, decisive


def relocate(
    settings: Sequence[FrameworkSetting], at: Site | None, related: Related, backward_at: Site | None
) -> tuple[Site | None, Related]:
    """Return the location and the related lines to show for a finding that a rule reported at `at`."""
    handed_over = frameworks.starts_framework(at, backward_at)
    decisive = [(frameworks.nearest(each.finder, at), each.label) for each in settings if each.decisive]
    if not handed_over:
        if decisive and decisive[0][0] is not None and frameworks.unpacks_arguments(at):
            return decisive[0][0], [(at, "the model is called here"), *related]
        return at, [*related, *decisive]
    places = [*decisive, *related]
    places += [(frameworks.nearest(each.finder, at), each.label) for each in settings if not each.decisive]
    places += [(frameworks.trainer(at), "the trainer is built here")]
    places = [(site, label) for site, label in places if site is not None and site != at]
    return (places[0][0], [*places[1:], (at, "the framework runs it from here")]) if places else (at, related)
