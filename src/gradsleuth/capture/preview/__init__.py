"""Keep the first batches as they reach the model and the loss, for `gradsleuth batch`."""
