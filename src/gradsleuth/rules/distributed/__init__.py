"""Rules about ranks that should train one model together, and do not."""
