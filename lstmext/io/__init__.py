"""Reading and writing files: arrays, tables, sounds and scalers."""
