"""PyTorch Geometric, whose batches are objects and whose rows are nodes."""

import importlib

import pytest
import torch
from programs import assert_found, assert_silent
from unharmed import assert_unharmed


@pytest.fixture(autouse=True, scope="module")
def _importable():
    try:
        importlib.import_module("torch_geometric")
    except AttributeError as error:
        if error.obj is not torch.jit:
            raise
        pytest.skip("this PyTorch Geometric needs TorchScript, which this torch has dropped")


START = """
import torch_geometric as geometric
from torch_geometric import nn as layers

def graph(x):
    edges = geometric.utils.to_undirected(torch.randint(len(x), (2, 8)))
    return geometric.data.Data(x=x, edge_index=edges, y=(x[:, 0].mean() > 0).long()[None])

graphs = [graph(x) for x in inputs.split(5)]

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.out = layers.SAGEConv(-1, 8), nn.Linear(8, 2)

    def forward(self, data):
        return self.out(layers.global_mean_pool(self.conv(data.x, data.edge_index).relu(), data.batch))
"""
GRAPHS = """
model = Net()
optimizer = torch.optim.Adam(model.parameters(), 0.01)
loader = geometric.loader.DataLoader(sorted(graphs, key=lambda graph: int(graph.y)), 8, shuffle={})  # here
for epoch in range(2):
    for batch in loader:
        train_on(batch, batch.y)
"""
NODES = """
edges, mask = torch.randint(640, (2, 900)), torch.arange(640) < 300
model = layers.GCN(8, 8, 2, 3, dropout=0.1)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for epoch in range(4):
    optimizer.zero_grad()
    scores = model(inputs, edges).log_softmax({})  # here
    nn.functional.nll_loss(scores[mask], labels[mask]).backward()
    optimizer.step()
"""


def test_batches_of_graphs_through_a_lazy_layer():
    assert_unharmed(START + GRAPHS.format(True))


def test_graphs_that_are_sorted_by_class():
    assert_found(START + GRAPHS.format(False), "data/sorted-by-class")


def test_softmax_across_the_nodes():
    assert_found(START + NODES.format(0), "loss/softmax-axis")


def test_an_explainer_fits_its_mask_to_a_model_in_eval_mode():
    explain = """
settings = dict(mode="multiclass_classification", task_level="node", return_type="raw")
explainer = geometric.explain.Explainer(model, geometric.explain.GNNExplainer(5), "model", settings, None, "object")
explainer(inputs, edges, index=3)
"""
    assert_silent(START + NODES.format(1) + explain)
