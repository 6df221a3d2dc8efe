"""Tables, whose rows are steps. All but `table` and `columns` need pandas, so each is imported when a table comes.

A file or a frame is a `Sheet` of columns. `columns` chooses among those, `timeline` finds the rows' order, and
`assembling` makes the `Table` that a model runs on.
"""

WRITTEN_SUFFIXES = (".csv", ".tsv")
SPACED_SUFFIXES = (".txt", ".dat")  # spaces may part their columns, and they may be no tables at all
SUFFIXES = (*WRITTEN_SUFFIXES, *SPACED_SUFFIXES, ".parquet", ".xlsx")
