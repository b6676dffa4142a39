import torch
from torchtest2 import assert_invariance, check_model
from train import Model, sentences, tagging_loss

torch.manual_seed(0)
model, (tokens, mask, tags) = Model(), sentences(16)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
print(check_model(model, (tokens, mask), tags, loss_fn=lambda *pair: tagging_loss(*pair, mask), optimizer=optimizer))
other_padding = tokens.masked_fill(~mask, 1), mask
assert_invariance(model, (tokens, mask), lambda _: other_padding, output_fn=lambda out: tagging_loss(out, tags, mask))
