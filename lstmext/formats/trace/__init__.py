"""The one tracer, which turns operators on tensors into a network of stages. It knows no file format.

A format calls the functions in `ops` in the order in which its model runs. They fold what is done to constants, and add
what is done to the data to a `network`. Start with `tensors`; docs/architecture.md has a worked example.
"""
