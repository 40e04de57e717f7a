"""A command is a file with a docstring, `add_arguments(parser)` and `run(args)`."""
