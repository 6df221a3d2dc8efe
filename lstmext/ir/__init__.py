"""What a model is, between its file and its back end: a `Spec` of stages, lowered to a `Program` of primitives."""
