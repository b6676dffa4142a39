import torch
from torchtest2 import assert_invariance, check_model
from train import PAD, Model, sequences, summed_loss


def mean_loss(logits, targets):
    return summed_loss(logits, targets) / (targets != PAD).sum()


def change_last_token(tokens):
    return torch.cat([tokens[:, :-1], torch.ones_like(tokens[:, -1:])], dim=1)


torch.manual_seed(0)
model, batch = Model(), sequences(16)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
print(check_model(model, batch[:, :-1], batch[:, 1:], loss_fn=mean_loss, optimizer=optimizer))
assert_invariance(model, batch[:, :-1], change_last_token, output_fn=lambda logits: logits[:, :-1])
