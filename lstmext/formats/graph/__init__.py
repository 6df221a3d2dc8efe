"""Finds the chain of stages in a data-flow graph. ONNX and TFLite share it.

A format describes each operator with `operators`; `tracing` then follows the data from the input to the outputs,
carrying a `symbolic.Tensor` that says which features lie where.
"""
