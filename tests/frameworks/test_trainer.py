"""The Hugging Face Trainer and PEFT. A finding points at what the Trainer was given, not at `train()`."""

import pytest
from programs import alarms, assert_found, assert_silent, outcome
from unharmed import assert_unharmed

START = """
import peft, transformers

del optimizer
gpt = transformers.GPT2Config(vocab_size=20, n_positions=12, n_embd=16, n_layer=1, n_head=2)
bert = transformers.BertConfig(
    vocab_size=20, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16, num_labels=3
)
tokens = torch.randint(20, (64, 12))
texts = [{"input_ids": ids, "labels": ids} for ids in tokens]
classes = [{"input_ids": ids, "labels": ids[0] % 3} for ids in tokens]

def train(model, data, eval_dataset=None, **options):
    options = dict(use_cpu=True, num_train_epochs=1, save_strategy="no", disable_tqdm=True) | options
    trainer = transformers.Trainer(model, transformers.TrainingArguments("out", **options), None, data, eval_dataset)
    trainer.train()
"""
NEW_HEAD = """
transformers.BertModel(bert).save_pretrained("base")
model = transformers.BertForSequenceClassification.from_pretrained("base", num_labels=3)
settings = peft.LoraConfig({})  # here
model = peft.get_peft_model(model, settings)
train(model, classes)
"""
SAVED_ADAPTER = """
peft.get_peft_model(transformers.GPT2LMHeadModel(gpt), peft.LoraConfig()).save_pretrained("adapter")
model = peft.PeftModel.from_pretrained(transformers.GPT2LMHeadModel(gpt), "adapter")  # here
"""
FAULTS = {
    "loss/label-shift": """
def collate(ids):
    return {"input_ids": ids[:-1], "labels": ids[1:]}  # here
train(transformers.GPT2LMHeadModel(gpt), [*map(collate, tokens[:32])])
""",
    "loss/empty-mask": """
for row in texts:
    row["labels"] = row["labels"].clone()
    row["labels"][:12] = -100  # here
train(transformers.GPT2LMHeadModel(gpt), texts[:48])
""",
    "gradient/checkpoint-starves-parameters": """
model = peft.get_peft_model(transformers.BertForSequenceClassification(bert), peft.LoraConfig(task_type="SEQ_CLS"))
model.gradient_checkpointing_enable({"use_reentrant": True})  # here
model.disable_input_require_grads()
train(model, classes[:40])
""",
    "gradient/frozen-head": NEW_HEAD.format(""),
    "gradient/all-frozen": SAVED_ADAPTER + "model.enable_input_require_grads()\ntrain(model, texts[:40])",
    "numerics/born-in-optimizer": """
model = transformers.AutoModelForCausalLM.from_config(gpt, dtype=torch.float16)  # here
train(model, texts[:24], optim="adamw_torch")
""",
    "data/evaluated-on-training": """
model, val_rows = transformers.BertForSequenceClassification(bert), classes[:16]
train(model, classes[:32], eval_dataset=val_rows, eval_strategy="epoch")  # here
""",
}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_lora_with_a_new_head_checkpointing_and_evaluation():
    options = "gradient_checkpointing=True, gradient_accumulation_steps=2, warmup_steps=2, eval_strategy='epoch'"
    code = NEW_HEAD.format("task_type='SEQ_CLS'").replace("classes)", f"classes[:48], classes[48:], {options})")
    assert "6 of 6 parameter tensors received gradients, and 6 of those changed" in str(assert_unharmed(START + code))


@pytest.mark.parametrize("rule", FAULTS)
def test_fault(rule):
    assert_found(START + FAULTS[rule], rule)


def test_an_adapter_that_is_loaded_frozen_explains_the_crash():
    run = outcome(START + SAVED_ADAPTER + "train(model, texts)")
    (finding,) = alarms(run)
    assert "does not require grad" in run.error
    assert finding.location.source.endswith("# here") and "is_trainable=True" in finding.fix


def test_a_pretrained_model_in_a_loop_of_the_users():
    code = """
transformers.GPT2LMHeadModel(gpt).save_pretrained("base")
model = transformers.GPT2LMHeadModel.from_pretrained("base"){mode}
optimizer = torch.optim.AdamW(model.parameters())
for ids in tokens.view(8, 8, 12)[:5]:
    optimizer.zero_grad()
    model(ids[:, :-1], labels={labels}
    optimizer.step()
"""
    right, shifted = "ids[:, :-1]).loss.backward()", "ids[:, 1:]).loss.backward()  # here"
    assert_silent(START + code.format(mode=".train()", labels=right))
    assert_found(START + code.format(mode="  # here", labels=right), "model/trained-in-eval")
    assert_found(START + code.format(mode=".train()", labels=shifted), "loss/label-shift")
