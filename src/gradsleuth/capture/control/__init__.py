"""The objects that collectors share: the event bus, the hooks, and the level of instrumentation."""
