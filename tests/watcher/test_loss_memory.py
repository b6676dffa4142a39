"""`gradsleuth memory` charges the loss with its tensors, and a chunked loss saves what it predicts."""

import functools

import pytest
from metering import accuracy, device_profile, remedies
from programs import execute

LOGITS = 4 * 640 * 1000
PROGRAM = """
from torch.utils.checkpoint import checkpoint
F = nn.functional
body, head, teacher = nn.Sequential(nn.Linear(8, 16), nn.Tanh()), nn.Linear(16, 1000), nn.Linear(16, 1000)
optimizer = torch.optim.Adam([*body.parameters(), *head.parameters()])
def part(h, y):
    return LOSS
for step in range(2):
    h = body(inputs)
    loss = WHOLE
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""
CHUNKED = "sum(checkpoint(part, *pair, use_reentrant=False) for pair in zip(h.chunk(COUNT), labels.chunk(COUNT)))"
LOSSES = {
    "built in": "F.cross_entropy(head(h), y, reduction='sum')",
    "by hand": "((z := h @ head.weight.T).exp().sum(1).log() - z.gather(1, y[:, None])[:, 0]).sum()",
    "float copy": "-F.linear(h.bfloat16(), head.weight.bfloat16()).float().log_softmax(1)[range(len(y)), y].sum()",
    "teacher": "F.kl_div(head(h).log_softmax(1), torch.no_grad()(teacher)(h).softmax(1), reduction='sum')",
}
LLAMA = """
import transformers
from torch.utils.checkpoint import checkpoint
sizes = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2, use_cache=False)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=2000, **sizes))
optimizer = torch.optim.AdamW(model.parameters())
def part(h, y):
    return nn.functional.cross_entropy(model.lm_head(h).float(), y, reduction="sum")
for step in range(2):
    ids = torch.randint(2000, (4, 64))
    if COUNT:
        h, labels = model.model(ids).last_hidden_state[:, :-1].flatten(0, 1), ids[:, 1:].flatten()
        loss = CHUNKED / len(labels)
    else:
        loss = model(ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
""".replace("CHUNKED", CHUNKED)


def program(loss, count=0):
    whole = CHUNKED.replace("COUNT", str(count)) if count else "part(h, labels)"
    return PROGRAM.replace("LOSS", loss).replace("WHOLE", whole)


def assert_saving_is_real(found, with_chunks):
    remedy = found.remedies[0]
    assert remedy.kind == "chunked-loss"
    codes = with_chunks(0), with_chunks(accuracy.chunks_in(remedy.action))
    before, after = (accuracy.allocator_peak(functools.partial(execute, code)) for code in codes)
    assert remedy.saves == pytest.approx(before - after, rel=0.05)


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_is_charged_however_it_is_written_and_chunks_save_what_was_predicted(name):
    found = device_profile(program(LOSSES[name]))
    assert found.loss.bytes >= 3 * LOGITS and found.loss.bytes > 0.9 * found.peak
    assert (found.modules[0].what, found.modules[0].bytes) == ("the loss", found.loss.bytes)
    assert_saving_is_real(found, functools.partial(program, LOSSES[name]))


def test_the_loss_inside_a_hugging_face_model_is_charged_and_chunks_save_what_was_predicted():
    pytest.importorskip("transformers.models.llama.modeling_llama")
    found = device_profile(LLAMA.replace("COUNT", "0"))
    assert found.loss.bytes == pytest.approx(3 * 4 * 256 * 2000, rel=0.01)
    assert found.loss.what == "float32[256, 2000] from lm_head (Linear)"
    assert_saving_is_real(found, lambda count: LLAMA.replace("COUNT", str(count)))


@pytest.mark.parametrize("name", ["built in", "by hand"])
def test_a_loss_that_is_chunked_already_is_not_offered_chunks(name):
    assert "chunked-loss" not in remedies(device_profile(program(LOSSES[name], 2)))


@pytest.mark.parametrize("output", ["block(inputs)", "checkpoint(block, inputs, use_reentrant=False)", "last(inputs)"])
def test_a_wide_hidden_layer_is_not_the_loss(output):
    found = device_profile(f"""
    from torch.utils.checkpoint import checkpoint
    gate, up, down, lstm = nn.Linear(8, 200), nn.Linear(8, 200), nn.Linear(200, 3), nn.LSTM(8, 200)
    block = lambda x: down(gate(x).softmax(1) * up(x))
    last = lambda x: down(lstm(x.expand(3, -1, -1))[1][0][0])
    loss_fn({output}, labels).backward()
    """)
    assert found.loss is None and "chunked-loss" not in remedies(found)


def test_the_output_of_an_evaluation_is_not_the_loss():
    found = device_profile("""
    model = nn.Linear(8, 1000)
    for step in range(3):
        with torch.no_grad():
            model(inputs).softmax(1).sum()
        model(inputs[:2]).sum().backward()
    """)
    assert (found.peak > 2 * LOGITS, found.loss) == (True, None)
