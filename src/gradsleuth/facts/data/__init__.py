"""The facts about the data: batches, samples, tokens and evaluations."""
