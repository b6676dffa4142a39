"""Rules for faults in the data: how it is batched, shuffled, split, scaled and labelled."""
