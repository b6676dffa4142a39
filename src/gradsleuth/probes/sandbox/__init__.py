"""Run the user's loss and then restore all the state that it changed."""
