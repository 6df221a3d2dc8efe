"""Live Keras models: `from_keras`."""
