"""Work out what holds memory, how it grows, and what would reduce it."""
