"""One file for each algorithm, with its config, its loss and its update."""
