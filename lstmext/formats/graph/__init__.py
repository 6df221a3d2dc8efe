"""Interprets an ONNX or TFLite graph on the tracer.

`importer` is the way in. `inputs` says what each input may be, `interpreter` runs the nodes under each such layout, and
`outputs` makes a spec of the best trace. `cells` finds the cells that a file spells out in plain operators.
"""
