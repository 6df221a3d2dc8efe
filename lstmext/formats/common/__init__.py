"""What several formats need: chains of stages, the `select` argument, and weights that are known by name."""
