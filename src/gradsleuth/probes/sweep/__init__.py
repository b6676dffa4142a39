"""The process behind `gradsleuth backend`, which runs the kernel audit on a fixed list of cases."""
