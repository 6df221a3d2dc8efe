"""Tables, whose rows are steps. The modules in here need pandas, so each is imported when a table comes."""

TEXT_SUFFIXES = (".csv", ".tsv")
SUFFIXES = (*TEXT_SUFFIXES, ".parquet")
