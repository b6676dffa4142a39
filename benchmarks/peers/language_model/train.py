"""Train a causal language model on padded sequences, with gradient accumulation."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

PAD, WORDS, LENGTH, MICROBATCHES = 0, 32, 12, 2


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(WORDS, 32)
        self.places = nn.Embedding(LENGTH, 32)
        self.layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True)
        self.head = nn.Linear(32, WORDS)

    def forward(self, tokens):
        length = tokens.shape[1]
        hidden = self.words(tokens) + self.places(torch.arange(length))
        blocked = torch.ones(length, length, dtype=torch.bool).triu(1)
        return self.head(self.layer(hidden, src_mask=blocked))


def sequences(count):
    tokens = (torch.randint(WORDS, (count, 1)) + 3 * torch.arange(LENGTH)) % (WORDS - 1) + 1
    return tokens.masked_fill(torch.arange(LENGTH) >= torch.randint(3, LENGTH + 1, (count, 1)), PAD)


def summed_loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=PAD, reduction="sum")


def main():
    torch.manual_seed(0)
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for batch in DataLoader(sequences(960), batch_size=16, shuffle=True):
        optimizer.zero_grad()
        for tokens in batch.chunk(MICROBATCHES):
            logits = model(tokens[:, :-1])
            loss = summed_loss(logits, tokens[:, 1:]) / (batch[:, 1:] != PAD).sum()
            loss.backward()
        optimizer.step()


if __name__ == "__main__":
    main()
