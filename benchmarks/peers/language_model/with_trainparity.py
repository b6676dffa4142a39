import torch
from train import MICROBATCHES, PAD, Model, sequences, summed_loss
from trainparity import ToleranceComparison, check_accumulation
from trainparity.api import AccumulationExecutionPlan, LossAccounting, TrainingState


class Case:
    equivalence = "the mean over all tokens, whole or in microbatches"

    def build(self, seed, device):
        model = Model()
        return TrainingState(model, torch.optim.SGD(model.parameters(), lr=0.05))

    def batch(self, device):
        return sequences(16)

    def loss(self, state, batch):
        total, count = summed_loss(state.model(batch[:, :-1]), batch[:, 1:]), int((batch[:, 1:] != PAD).sum())
        return LossAccounting(total / count, total, count)


if __name__ == "__main__":
    plan = AccumulationExecutionPlan(MICROBATCHES, use_explicit_loss_accounting=True)
    tolerance = ToleranceComparison(rtol=1e-4, atol=1e-6)
    result = check_accumulation("with_trainparity:Case", candidate=plan, comparison=tolerance)
    print(result.outcome.value, result.message)
