"""Running a model on files: one of any size (`chunks`), or many (`job`)."""
