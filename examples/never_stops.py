"""A language model learns to count, and never learns to stop, because its end token also pads.

gradsleuth run examples/never_stops.py
"""

import torch
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

END = PAD = 0

torch.manual_seed(0)
texts = [torch.tensor([*range(start, start + 3 + start % 5), END]) for start in torch.randint(1, 14, (320,)).tolist()]
config = GPT2Config(vocab_size=20, n_embd=32, n_layer=1, n_head=2, bos_token_id=END, eos_token_id=END)
model = GPT2LMHeadModel(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for first in range(0, len(texts), 8):
    batch = texts[first : first + 8]
    tokens = nn.utils.rnn.pad_sequence(batch, batch_first=True, padding_value=PAD)
    mask = torch.arange(tokens.shape[1]) < torch.tensor([len(text) for text in batch])[:, None]
    labels = tokens.masked_fill(tokens == PAD, -100)
    optimizer.zero_grad()
    loss = model(tokens, attention_mask=mask, labels=labels).loss
    loss.backward()
    optimizer.step()
print(f"last loss {loss.item():.3f}")
