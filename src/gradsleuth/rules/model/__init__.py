"""Rules for a model that does not compute what its author intended."""
