"""The `lstmext` and `lstm-run` commands."""
