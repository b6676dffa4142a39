"""A run resumes with only a part of its state.

The rule lists what was restored before an optimizer's first update: the weights, the optimizer, the schedule, the
gradient scaler and an average of the weights. It warns if the optimizer's state is restored and the weights are not.
It gives a note if another part starts afresh although the optimizer is restored, or although the file holds that part.
Starting from a file that holds only weights is fine-tuning, and is not reported. `gradsleuth check` measures whether a
part that starts afresh changes the training.

Bad:

    import io
    optimizer = torch.optim.Adam(model.parameters())
    for x, y in batches:
        train_on(x, y)
    file = io.BytesIO()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
    checkpoint = torch.load(io.BytesIO(file.getvalue()))
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3))
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.load_state_dict(checkpoint["optimizer"])
    for x, y in batches:
        train_on(x, y)

Good:

    import io
    optimizer = torch.optim.Adam(model.parameters())
    for x, y in batches:
        train_on(x, y)
    file = io.BytesIO()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
    checkpoint = torch.load(io.BytesIO(file.getvalue()))
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3))
    model.load_state_dict(checkpoint["model"])
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.load_state_dict(checkpoint["optimizer"])
    for x, y in batches:
        train_on(x, y)
"""

from gradsleuth.analysis.loop.checkpoints import Resume, file_name, listed
from gradsleuth.facts.checkpoints import StatePart
from gradsleuth.facts.loop import End
from gradsleuth.rules.base import Component, Rule, Severity, on


class PartialResume(Rule):
    name = "checkpoint/partial-resume"
    examines = "start from a file"
    if_absent = "no optimizer starts from weights or state that are loaded from a file"
    symptom_of = ("update/state-lost", "model/weights-not-loaded")
    requires = (Component.CHECKPOINTS,)

    def why_passed(self) -> str | None:
        return "; ".join(dict.fromkeys(resume.describe() for resume in self.run.checkpoints.resumes)) or None

    @on(End)
    def on_end(self, _: End) -> None:
        for resume in self.run.checkpoints.resumes:  # An average is seen only after the first update.
            self.on_resume(resume)

    @on(Resume)
    def on_resume(self, resume: Resume) -> None:
        restored, fresh = resume.parts(restored=True), resume.parts(restored=False)
        stored = {part for file in resume.files for part in file.parts}
        fits = any(len(resume.optimizer.parameters) in file.optimizer_sizes for file in resume.files)
        lost = fresh if StatePart.OPTIMIZER in restored else [part for part in fresh if fits and part in stored]
        if not lost:
            return
        has_weights = StatePart.WEIGHTS not in lost
        details = [f"{file_name(resume.file.path)} is loaded before the first update of {resume.optimizer.kind}"]
        details += [f"the checkpoint holds the state of the {listed(kept)}"] if (kept := stored & {*lost}) else []
        details += [] if has_weights else ["the checkpoint holds tensors of the weights' sizes, with other values"]
        self.report(
            Severity.NOTE if has_weights else Severity.WARNING,
            f"this run restores the {listed(restored)}, and starts the {listed(lost)} afresh",
            at=resume.sites.get(restored[-1]) or resume.file.site,
            fix=f"to continue the earlier run, restore the {listed(lost)} with load_state_dict() too",
            related=[(resume.sites.get(part), f"this is the {part.value}") for part in lost if has_weights],
            parameters=resume.optimizer.parameters,
            details=details,
            evidence={"restored": listed(restored), "afresh": listed(lost)},
        )
