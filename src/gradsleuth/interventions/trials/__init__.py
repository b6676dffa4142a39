"""Train again from the first weights of a program, with one of its settings changed."""
