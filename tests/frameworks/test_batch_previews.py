"""What `gradsleuth batch` shows under transformers and Lightning."""

import pytest
from previewing import pairs, previewed, unusual

transformers = pytest.importorskip("transformers")

START = """
import tokenizers, transformers
words = ["<unk>", "</s>", "Q", "A", "a", "b", "c", "<pad>"]
backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, unk_token="<unk>"))
backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
tokenizer = transformers.PreTrainedTokenizerFast(
    tokenizer_object=backend, eos_token="</s>", pad_token="</s>", model_input_names=["input_ids", "attention_mask"]
)
rows = [tokenizer("Q a A b </s>"), tokenizer("Q a b A c </s>")]
"""


def test_a_trainer_evaluates_at_once_and_shows_its_masked_end_token(tmp_path):
    code = """
config = transformers.GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1, bos_token_id=1, eos_token_id=1)
options = transformers.TrainingArguments(
    out, eval_strategy="steps", eval_steps=10**6, max_steps=10**7, report_to=[], use_cpu=True, disable_tqdm=True
)
collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
transformers.Trainer(transformers.GPT2LMHeadModel(config), options, collator, rows, rows).train()
"""
    preview = previewed(START + code, out=str(tmp_path))
    for batch in (*preview.training, *preview.evaluation):
        assert "Q>a a>A A>b b- </s>- </s>~" in map(pairs, batch.texts[0].samples)
        assert unusual(batch) == ["the end token </s> is in the input 2 times, and is never a target"]
    assert preview.evaluation[0].step == 1


def test_a_decoders_input_is_shown_although_the_model_makes_it_from_the_labels():
    code = """
config = transformers.T5Config(
    vocab_size=8, d_model=4, d_kv=2, d_ff=4, num_layers=1, num_heads=1, decoder_start_token_id=7, pad_token_id=7
)
batch = tokenizer.pad(rows, return_tensors="pt")
transformers.T5ForConditionalGeneration(config)(**batch, labels=torch.tensor([[6, 4, 1], [5, 1, -100]])).loss.backward()
"""
    source, target = previewed(START + code).training[0].texts
    assert pairs(source.samples[0]) == "Q- a- A- b- </s>- </s>~" and not source.has_targets
    assert pairs(target.samples[0]) == "<pad>>c c>a a></s>"


def test_lightning_validates_at_once():
    pytest.importorskip("lightning")
    preview = previewed("""
        import lightning
        class Net(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = model
            def training_step(self, batch):
                return loss_fn(self.net(batch[0]), batch[1])
            validation_step = training_step
            def configure_optimizers(self):
                return optimizer
        loader = torch.utils.data.DataLoader(batches, None)
        lightning.Trainer(barebones=True, accelerator="cpu", check_val_every_n_epoch=50).fit(Net(), loader, loader)
    """)
    assert (preview.evaluation[0].step, preview.evaluation[0].train_mode) == (1, False)
