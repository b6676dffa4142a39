"""Train a transformer to tag each token of padded sentences."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

PAD, WORDS, TAGS, LENGTH = 0, 32, 5, 12


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(WORDS, 32)
        self.layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True)
        self.head = nn.Linear(32, TAGS)

    def forward(self, tokens, mask):
        hidden = self.layer(self.words(tokens), src_key_padding_mask=~mask)
        return self.head(hidden)


def sentences(count):
    mask = torch.arange(LENGTH) < torch.randint(3, LENGTH + 1, (count, 1))
    tokens = torch.randint(1, WORDS, (count, LENGTH)).masked_fill(~mask, PAD)
    return tokens, mask, tokens % TAGS


def tagging_loss(logits, tags, mask):
    return F.cross_entropy(logits[mask], tags[mask])


def main():
    torch.manual_seed(0)
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for tokens, mask, tags in DataLoader(TensorDataset(*sentences(960)), batch_size=16, shuffle=True):
        optimizer.zero_grad()
        loss = tagging_loss(model(tokens, mask), tags, mask)
        loss.backward()
        optimizer.step()


if __name__ == "__main__":
    main()
