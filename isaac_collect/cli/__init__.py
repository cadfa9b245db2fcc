"""The command line: text in, dataclasses out. Only this layer imports Hydra."""
