"""The laws on batches of tokens hold however the targets reach the loss, and the nearest correct programs pass."""

import re
import textwrap

import pytest
from programs import alarms, assert_found, assert_silent, execute, status, watched

END, PADDING, PROMPT = "loss/end-token-not-trained", "loss/padding-as-targets", "loss/prompt-only"
TRUNCATED, DOUBLED, IDS = "data/answers-truncated", "data/doubled-start-token", "data/token-ids-do-not-fit"
UNEQUAL = "loss/unequal-token-weights"

START = """
import types
F = nn.functional
pad_id, bos_id, eos_id = 0, 1, 2
class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scores, targets):
        ctx.save_for_backward(scores, targets)
        return scores.log_softmax(1).gather(1, targets[:, None])[:, 0]
    @staticmethod
    def backward(ctx, gradient):
        scores, targets = ctx.saved_tensors
        return (F.one_hot(targets, 24) - scores.softmax(1)) * gradient[:, None], None
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(24, 8), nn.Linear(8, 24)
    def forward(self, input_ids, attention_mask=None, position_ids=None, labels=None):
        return self.head(self.embed(input_ids))
model = Model()
optimizer = torch.optim.Adam(model.parameters())
def example():
    first, asked, answered = (int(torch.randint(3, high, ())) for high in (20, 9, 7))
    text = [(first + i) % 20 + 4 for i in range(asked + answered)]
    return [bos_id, *text[:asked]], [*text[asked:], eos_id]
def padded(rows, value):
    return nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, value)
"""
CONFIG = "model.config = types.SimpleNamespace(pad_token_id=pad_id, bos_token_id=bos_id, eos_token_id=eos_id)\n"
TOKENIZER = """
import tokenizers, transformers
words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"word{i}": i for i in range(24)}))
class Data:
    def __init__(self):
        self.tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=words, pad_token=f"word{pad_id}", bos_token="word1", eos_token="word2")
data = Data()
"""
LOOP = """
def encode(prompt, answer):
{encode}
    return ids, labels
for _ in range({steps}):
    rows, goals = zip(*[encode(*example()) for _ in range(4)])
    ids, labels, attended = padded(rows, pad_id), padded(goals, -100), padded([[1] * len(row) for row in rows], 0)
{step}
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""
ANSWERS = "ids, labels = prompt + answer, [-100] * len(prompt) + answer"
WHOLE = "ids = labels = prompt + answer"
INVERTED = "ids, labels = prompt + answer, prompt + [-100] * len(answer)  # here"
CALL = "scores, goal = model(ids, attention_mask=attended)[:, :-1], labels[:, 1:]\nkeep = goal >= 0\n"
BUILT_IN = CALL + "loss = F.cross_entropy(scores.mT, goal)"
BY_ID = "labels[ids == pad_id] = -100  # here\n"
LOSSES = {
    "masked afterwards": CALL + "loss = F.cross_entropy(scores.mT, ids[:, 1:], reduction='none')[keep].mean()",
    "gather": CALL + "loss = -(scores.log_softmax(2).gather(-1, ids[:, 1:, None])[..., 0] * keep).mean()",
    "selected positions": CALL + "loss = F.cross_entropy(scores[keep], goal[keep])",
    "chunks of time": CALL
    + "loss = sum(F.cross_entropy(s.mT, g, reduction='sum') for s, g in zip(scores.split(3, 1), goal.split(3, 1)))",
    "fused": CALL + "loss = -(Fused.apply(scores.flatten(0, 1), goal.clamp(min=0).flatten()) * keep.flatten()).mean()",
    "time first": "loss = F.cross_entropy(model(ids.T[:-1]).flatten(0, 1), labels.T[1:].flatten())",
    "padding-free": """
        places = torch.cat([torch.arange(len(row)) for row in rows])[None]
        scores = model(ids[attended == 1][None], position_ids=places)[0, :-1]
        loss = F.cross_entropy(scores, labels[attended == 1].masked_fill(places[0] == 0, -100)[1:])
    """,
    "only named as labels": """
        scores = model(ids, attended, labels=labels)[:, :-1]
        loss = -(scores.log_softmax(2) * (labels[:, 1:, None] == torch.arange(24))).mean()
    """,
}


def program(encode=ANSWERS, step=BUILT_IN, setup=CONFIG, steps=4):
    encode, step = (textwrap.indent(textwrap.dedent(each).strip(), "    ") for each in (encode, step))
    return START + setup + LOOP.format(encode=encode, step=step, steps=steps)


def notes(code):
    return [each.rule for each in assert_silent(code).findings]


@pytest.mark.parametrize("name", LOSSES)
def test_the_targets_are_read_behind_any_loss(name):
    assert_found(program(INVERTED, LOSSES[name]), PROMPT)
    run = assert_silent(program(ANSWERS, LOSSES[name]))
    assert not run.findings and {status(run, rule)[0] for rule in (END, PROMPT, TRUNCATED, DOUBLED)} == {"passed"}


def test_an_end_token_that_is_masked_with_the_padding():
    finding = assert_found(program(step=BY_ID + BUILT_IN, setup="pad_id = 2\n" + CONFIG), END)
    assert "id 2" in finding.message and "by position" in finding.fix


def test_the_attention_mask_shows_an_end_token_that_nothing_names():
    assert_found(program(WHOLE, BY_ID + BUILT_IN.replace("attention_mask=", ""), "pad_id = 2\n"), END)


def test_the_tokenizer_shows_an_end_token_without_a_mask():
    step = "loss = F.cross_entropy(model(ids[:, :-1]).mT, ids[:, 1:], ignore_index=pad_id)  # here"
    assert_found(program(WHOLE, step, "pad_id = 2\n" + TOKENIZER), END)


def test_padding_with_the_end_token_is_no_masked_end_token():
    step = "loss = F.cross_entropy(model(ids[:, :-1]).mT, ids[:, 1:], ignore_index=pad_id)  # here"
    assert_silent(program("ids = labels = prompt + answer[:-1]", step, "pad_id = 2\n" + TOKENIZER))


def test_an_end_token_that_was_never_appended():
    code = program("answer = answer[:-1] + data.tokenizer.encode('')  # here\n" + ANSWERS, setup=TOKENIZER)
    assert "append" in assert_found(code, END).fix
    assert notes(program("ids = labels = prompt + answer[:-1]", setup=TOKENIZER)) == [END]


def test_answers_of_one_length_need_no_end_token():
    assert notes(program("answer = answer[:3]\n" + ANSWERS, setup=TOKENIZER)) == [END]


def test_padding_as_targets():
    finding = assert_found(program(WHOLE, CALL + "loss = F.cross_entropy(scores.mT, ids[:, 1:])  # here", ""), PADDING)
    assert 0.05 < finding.evidence["padding_targets"] / finding.evidence["targets"] < 0.4


def test_the_labels_of_an_encoder_decoder_model():
    step = """
        labels = padded(goals, {})
        scores = model(input_ids=padded(rows, 0), labels=labels).mean(1, True) + model.head.weight.sum(1)
        loss = F.cross_entropy(scores.expand(-1, labels.shape[1], -1).mT, labels)
    """
    setup = TOKENIZER + "model.config = types.SimpleNamespace(is_encoder_decoder=True)\n"
    encode = "ids, labels = prompt, answer + answer[:-1] * (len(prompt) % 3)"
    assert [each.rule for each in alarms(watched(program(encode, step.format(0), setup)))] == [PADDING]
    assert status(assert_silent(program(encode, step.format(-100), setup)), END)[0] == "passed"


def test_two_start_tokens():
    assert_found(
        program(
            "prompt = [tokenizer.bos_token_id] + prompt  # here\n" + ANSWERS,
            setup=TOKENIZER + "tokenizer = data.tokenizer\n",
        ),
        DOUBLED,
    )


@pytest.mark.parametrize("limit", [6, 10])
def test_answers_that_are_truncated(limit):
    encode = f"{ANSWERS}\nids, labels = ids[:max_length], labels[:max_length]  # here"
    step = BUILT_IN.replace("goal)", "goal, reduction='sum')")
    finding = assert_found(program(encode, step, TOKENIZER + f"max_length = {limit}\n", steps=8), TRUNCATED)
    assert finding.evidence["limit"] == limit


def test_labels_without_any_target_are_found_without_tapes():
    step = "scores = model(ids, labels=labels * 0 - 100)  # here\nloss = Fused.apply(scores[:0, 0], ids[:0, 0]).sum()"
    run = watched(program(step=step, steps=7))
    assert [each.rule for each in alarms(run)] == ["loss/empty-mask"] and "length limit" in alarms(run)[0].fix


def test_padding_with_random_ids_draws_only_a_note():
    encode = "labels = prompt + answer\nids = labels + torch.randint(3, 24, (20 - len(labels),)).tolist()"
    step = "labels = F.pad(labels, (0, 20), value=-100)[:, 1:21]\nloss = F.cross_entropy(model(ids).mT, labels)"
    assert notes(program(encode, step, "")) == [PROMPT]


def test_a_finding_is_withdrawn_when_later_batches_disprove_it():
    step = "if _ < 3:\n    labels[ids == eos_id] = -100\n" + BUILT_IN
    assert status(assert_silent(program(step=step, steps=5)), END)[0] == "passed"


CORRECT = {
    "the whole text, padded with the end token": program(WHOLE, setup="pad_id = 2\n" + TOKENIZER),
    "the first padding as the end token": program(
        "ids, labels = prompt + answer[:-1], prompt + answer",
        "ids, attended = F.pad(ids, (0, 1), value=2), F.pad(attended, (0, 1))\n" + BUILT_IN,
        "pad_id = 2\n" + TOKENIZER,
    ),
    "examples that are shifted before they are padded": program(
        "ids, labels = (prompt + answer)[:-1], (prompt + answer)[1:]",
        "loss = F.cross_entropy(model(ids, attended).mT, labels)",
        TOKENIZER,
    ),
    "padding on the left": program(
        "ids, labels = (prompt + answer)[::-1], ([-100] * len(prompt) + answer)[::-1]",
        "ids, labels, attended = ids.flip(1), labels.flip(1), attended.flip(1)\n" + BUILT_IN,
    ),
    "a template's fixed ending": program("ids, labels = prompt + answer + [3, 4], prompt + answer + [-100] * 2"),
    "a loss for the prompt and another for the answer": program(
        INVERTED, BUILT_IN + " / 9 + F.cross_entropy(scores.mT, ids[:, 1:].masked_fill(keep | (ids[:, 1:] == 0), -100))"
    ),
}


@pytest.mark.parametrize("name", CORRECT)
def test_correct_programs_pass(name):
    run = assert_silent(CORRECT[name])
    assert not run.findings and {status(run, rule)[0] for rule in (END, PADDING, PROMPT)} == {"passed"}


OTHER_TASKS = {
    "chunks with no end token": program("ids = labels = (prompt + answer)[1:7]", setup=TOKENIZER),
    "a masked language model": program(
        step="""
            hidden = (torch.rand(ids.shape) < 0.3) & (ids > 2)
            labels = ids.masked_fill(~hidden, -100)
            loss = F.cross_entropy(model(ids.masked_fill(hidden, 3), attention_mask=attended, labels=labels).mT, labels)
        """,
        setup=TOKENIZER,
    ),
    "a classifier": program(step="loss = F.cross_entropy(model(ids, attended).mean(1), ids[:, 1] % 3)"),
    "rewards that are all positive": program(
        step=BY_ID + LOSSES["gather"].replace("* keep", "* keep * torch.tensor([[1], [2], [0], [3]])"),
        setup="pad_id = 2\n" + CONFIG,
    ),
    "rewards of both signs": program(
        step=BY_ID + LOSSES["gather"].replace("* keep", "* keep * torch.tensor([[1], [-1], [0], [1]])"),
        setup="pad_id = 2\n" + CONFIG,
    ),
}


@pytest.mark.parametrize("name", OTHER_TASKS)
def test_other_tasks_draw_nothing(name):
    run = assert_silent(OTHER_TASKS[name])
    assert not run.findings and "not_checked" not in {status(run, rule)[0] for rule in (END, PADDING, PROMPT)}


def test_targets_that_cannot_be_read_are_not_checked():
    step = """
        pick = lambda s, g: F.cross_entropy(s.mT, g)
        loss = torch.utils.checkpoint.checkpoint(pick, model(ids)[:, :-1], labels[:, 1:], use_reentrant=False)
    """
    assert status(watched(program(step=step, setup="import torch.utils.checkpoint\n")), PROMPT)[0] == "not_checked"


def test_a_mean_over_each_sequence_is_meant():
    code = """
        for step in range(8):
            ids = (torch.randint(20, (1, 1)) + torch.arange(5 if step % 2 else 40)) % 20
            F.cross_entropy(model(ids)[:, :-1].mT, ids[:, 1:]{}.backward()  # here
            if step % 2:
                optimizer.step()
                optimizer.zero_grad()
    """
    finding = assert_found(START + textwrap.dedent(code).format(")"), UNEQUAL)
    assert finding.evidence["ratio"] == pytest.approx(39 / 4)
    assert_silent(START + textwrap.dedent(code).format(", reduction='none').mean(1).mean()"))


def test_a_tokenizer_that_is_larger_than_the_embedding():
    assert notes(program(setup=TOKENIZER + "data.tokenizer.add_tokens(['new'])\n")) == [IDS]


def test_reading_tokens_changes_nothing_and_quotes_none():
    code = program(INVERTED, LOSSES["fused"], TOKENIZER) + "import sys\nsys.trained = model.head.weight.tolist()\n"
    plain = execute(code)["sys"].trained
    (finding,) = watched(code).findings
    assert vars(__import__("sys")).pop("trained") == plain
    assert not re.search(r"word\d|\d+, \d+", " ".join([finding.message, *finding.details, str(finding.evidence)]))
