"""Collect the batches of `gradsleuth batch` from a small program, in this process."""

import contextlib
import warnings

from programs import execute

from gradsleuth.facts.settings import Settings
from gradsleuth.interventions.preview import PreviewRun


class Finished(BaseException):
    pass


def previewed(code, *, batches=1, samples=None, **names):
    def publish(preview):
        if preview.is_complete:
            raise Finished

    run = PreviewRun(Settings((), batches=batches, samples=samples), publish)
    run.install()
    try:
        with warnings.catch_warnings(), contextlib.suppress(Finished):
            warnings.simplefilter("ignore")
            execute(code, **names)
            run.finish()
    finally:
        run.patches.undo()
    preview = run.collector.preview
    assert preview.error is None, preview.error.traceback
    return preview


def pairs(sample):
    """Return a sample as "input>target" for each position. "-" follows an ignored input, and "~" a padded one."""
    cells = zip(sample.tokens, sample.targets, sample.padded, strict=True)
    return " ".join(token + "~" * pad + (f">{target}" if target else "-" * (not pad)) for token, target, pad in cells)


def unusual(batch):
    return [each.words for text in batch.texts for each in text.remarks if each.unusual]
