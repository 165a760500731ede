"""One module per command, each with `add_arguments(parser)` and `run(options)`. Its docstring is its help.

They import torch inside `run` only, which keeps `cafm --help` instant.
"""
