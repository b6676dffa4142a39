import torch
from train import Model, readings
from trainparity import ToleranceComparison, check_accumulation
from trainparity.api import AccumulationExecutionPlan, LossAccounting, TrainingState


class Case:
    equivalence = "the mean over all samples, whole or in equal microbatches"

    def build(self, seed, device):
        model = Model()
        return TrainingState(model, torch.optim.SGD(model.parameters(), lr=0.05))

    def batch(self, device):
        return readings(16)

    def loss(self, state, batch):
        series, site, target = batch
        return LossAccounting(torch.nn.functional.mse_loss(state.model(series, site), target))


if __name__ == "__main__":
    plan = AccumulationExecutionPlan(2)
    tolerance = ToleranceComparison(rtol=1e-4, atol=1e-6)
    result = check_accumulation("with_trainparity:Case", candidate=plan, comparison=tolerance)
    print(result.outcome.value, result.message)
