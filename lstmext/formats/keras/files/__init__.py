"""Reads each kind of Keras file into a tree of layers and their arrays. Nothing here traces a model."""
