"""The terms of the loss grow differently with the batch size.

The batch is doubled by repeating its samples. A term that is a mean stays as it is, and one that is a sum doubles. A
term that halves has been averaged twice, so the other terms outweigh it by the batch size. A sum beside a mean ties the
balance of the terms to the batch size, and draws a note if the sum has taken over.

Bad:

    for x, y in batches:
        scores = model(x)
        loss = (loss_fn(scores, y) + 0.01 * scores.square().sum()) / len(x)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

Good:

    for x, y in batches:
        scores = model(x)
        loss = loss_fn(scores, y) + 0.01 * scores.square().sum() / len(x)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""

import math

from gradsleuth.experiments.base import Absent, CannotRun, Held, Picture, Result, Severity, Subject, broken
from gradsleuth.rules import wording

NAME = "loss/terms-scale-apart"

PRECISION = 0.02  # A term's growth must be this close to a power of two to count as one.
DOMINANT = 10  # A summed term has taken over once it is this many times all the averaged ones.


def perform(subject: Subject) -> Result:
    subject.require_loss()
    if len([value for _, value in subject.baseline.terms if value]) < 2:
        return Absent("the loss has one term")
    subject.require_whole_rows()
    half = list(range(max(subject.batch.size // 2, min(subject.batch.size, 2))))  # Twice this needs no more memory.
    single, double = (subject.step.run(subject.batch.rows(half * n), trace=True, constant_draws=True) for n in (1, 2))
    if [each.site for each, _ in single.terms] != [each.site for each, _ in double.terms]:
        raise CannotRun("the loss has other terms when the batch is doubled")
    terms = [
        (operator, before, round(math.log2(after / before)))
        for (operator, before), (_, after) in zip(single.terms, double.terms, strict=True)
        if before * after > 0 and abs(math.log2(after / before) - round(math.log2(after / before))) < PRECISION
    ]
    powers = {power for operator, _, power in terms if operator.outputs[0].batch or power == 0}
    on_data = [term for term in terms if term[0].outputs[0].batch]
    if not on_data:
        raise CannotRun("no term of the loss is a plain sum or mean over the samples")
    lowest, highest = min(on_data, key=lambda term: term[2]), max(on_data, key=lambda term: term[2])
    sizes = {power: sum(abs(value) for _, value, each in on_data if each == power) for power in powers}
    if lowest[2] < 0 <= highest[2]:
        # A term that compares the samples can halve by chance. It will not also fall to a third.
        tripled = subject.step.run(subject.batch.rows(half * 3), trace=True, constant_draws=True).terms
        values = [after for (each, _), (_, after) in zip(single.terms, tripled, strict=False) if each is lowest[0]]
        if not any(math.isclose(each, lowest[1] * 3.0 ** lowest[2], rel_tol=PRECISION) for each in values):
            raise CannotRun("a term of the loss is no plain sum or mean over the samples")
        severity, odd, other = Severity.WARNING, lowest, highest
        message = f"this term is divided by the batch size twice, so it counts {subject.batch.size} times too little"
        fix = "divide it once: sum it here, or leave it out of the later division"
    elif sizes.get(1, 0) > DOMINANT * sizes.get(0, math.inf) > 0:
        severity, odd, other = Severity.NOTE, max(on_data, key=lambda term: (term[2], abs(term[1]))), lowest
        message = "this term is summed over the batch and another is averaged, so it outweighs that one"
        fix = "reduce all terms in the same way, so that their balance does not change with the batch size"
    else:
        return Held(f"with the batch doubled, none of the loss's {len(terms)} terms shrank against another")
    total = single.loss_value.operator if single.loss_value else None
    labels = tuple(wording.line(operator.site) for operator, _, _ in terms)
    return broken(
        NAME,
        severity,
        message,
        at=odd[0].site,
        fix=fix,
        related=[
            (
                total.site if total else None,
                "the loss is put together here",
            ),
            (other[0].site, "the other term"),
        ],
        details=[f"doubling the batch multiplies this term by {2.0 ** odd[2]:g}, and the other by {2.0 ** other[2]:g}"],
        evidence={"growth": 2.0 ** odd[2], "other_growth": 2.0 ** other[2], "batch_size": subject.batch.size},
        picture=Picture(
            "Growth of each term when the batch is doubled",
            "term",
            labels,
            tuple(2.0 ** term[2] for term in terms),
            (terms.index(odd),),
        ),
    )
