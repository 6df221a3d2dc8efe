"""Finds the network of stages in a data-flow graph. ONNX and TFLite share it.

- The graph: `model` is a file's nodes and tensors by name. A format fills it in, and a pass may rewrite it.
- The operators: a format describes each as a function of `tensors`, with `moves`, `elementwise`, `reductions`,
  `products`, `norms` and `windows`. These fold constants, and add what is done to the data to a `network`. What
  `select` may name is described as one of the `outcomes` instead, which need not know the data.
- The tracing: `inputs` says what each input may be, `tracing` follows the data through the nodes, and `outputs` makes
  the spec. `reading` is the way in.
- What repeats: `cells` finds the cells that a file spells out, and `rolling` the stages that it applies to each step.
"""
