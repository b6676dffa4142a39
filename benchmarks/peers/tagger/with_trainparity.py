import torch
from train import Model, sentences, tagging_loss
from trainparity import ToleranceComparison, check_accumulation
from trainparity.api import AccumulationExecutionPlan, LossAccounting, TrainingState


class Case:
    equivalence = "the mean over all tokens, whole or in microbatches that are padded to their own longest sentence"

    def build(self, seed, device):
        model = Model()
        return TrainingState(model, torch.optim.SGD(model.parameters(), lr=0.05))

    def batch(self, device):
        return sentences(16)

    def split_batch(self, batch, count):
        parts = zip(*(tensor.chunk(count) for tensor in batch), strict=True)
        return [[tensor[:, : part[1].sum(1).max()] for tensor in part] for part in parts]

    def loss(self, state, batch):
        tokens, mask, tags = batch
        mean, count = tagging_loss(state.model(tokens, mask), tags, mask), int(mask.sum())
        return LossAccounting(mean, mean * count, count)


if __name__ == "__main__":
    plan = AccumulationExecutionPlan(16)
    tolerance = ToleranceComparison(rtol=1e-4, atol=1e-6)
    result = check_accumulation("with_trainparity:Case", candidate=plan, comparison=tolerance)
    print(result.outcome.value, result.message)
