"""Each rule is a module that reports one fault, and each family of rules is a folder."""
