"""Follow gradients, updates, schedules and the loss from step to step."""
