"""The experiments of `gradsleuth check`. Each module with a `NAME` tests one property of every correct program."""
