import torch
from torchtest2 import check_model
from train import Model, readings

torch.manual_seed(0)
model, (series, site, target) = Model(), readings(16)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
print(check_model(model, (series, site), target, loss_fn=torch.nn.functional.mse_loss, optimizer=optimizer))
