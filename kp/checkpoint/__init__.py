"""Finding a model and reading its config and weights."""
