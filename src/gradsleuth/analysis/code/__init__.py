"""Read the source code of the user's program, where the run alone cannot show a line or an intent."""
