"""Keep a copy of the user's program from changing their files. Only the standard library is imported here."""
