"""What users call: models, streams, futures and observers."""
