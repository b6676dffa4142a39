"""A LoRA fine-tune of SmolLM2-135M on padded batches of four texts, with 64 to 128 tokens each."""

import sys

import peft
import torch
import transformers
from torch.utils.data import DataLoader

NAME = "HuggingFaceTB/SmolLM2-135M"
STEPS = int(sys.argv[1]) if len(sys.argv) > 1 else 200

torch.manual_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
tokenizer.pad_token = tokenizer.eos_token
model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_dropout=0.05, task_type="CAUSAL_LM"))
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=2e-4)


def sums() -> dict[str, list[int]]:
    text = " ".join(f"The sum of {a} and {b} is {a + b}." for a, b in torch.randint(100, (16, 2)).tolist())
    return dict(tokenizer(text, truncation=True, max_length=int(torch.randint(64, 129, ()))))


collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
model.train()
for batch in DataLoader([sums() for _ in range(4 * STEPS)], batch_size=4, shuffle=True, collate_fn=collator):
    outputs = model(**batch)
    outputs.loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"loss {outputs.loss.item():.3f}")
