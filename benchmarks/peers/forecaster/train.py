"""Train a GRU to forecast a value from a series of readings and from the features of their site."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

LENGTH, FEATURES = 6, 4


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(FEATURES, 32)
        self.site = nn.Linear(FEATURES, 32)
        self.head = nn.Linear(32, 1)

    def forward(self, series, site):
        steps = series.transpose(0, 1)
        hidden = self.gru(steps)[0][-1]
        context = self.site(site)
        return self.head(torch.tanh(hidden + context)).squeeze(1)


def readings(count):
    series, site = torch.randn(count, LENGTH, FEATURES), torch.randn(count, FEATURES)
    return series, site, series[:, -2:].mean((1, 2)) + site.mean(1)


def main():
    torch.manual_seed(0)
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for series, site, target in DataLoader(TensorDataset(*readings(960)), batch_size=16, shuffle=True):
        optimizer.zero_grad()
        loss = F.mse_loss(model(series, site), target)
        loss.backward()
        optimizer.step()


if __name__ == "__main__":
    main()
