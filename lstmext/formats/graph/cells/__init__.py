"""Cells that a file spells out in plain operators.

A step is traced like any other part of a graph. `equations` reads cells out of the stages that result, and `probing`
checks each reading on random values. `loops`, `one_step` and `unrolled` each prove, for their kind of file, that a
cell's new state is the next step's old one, and then put a recurrent layer in its place.
"""
