"""The operators that formats build on. Each takes and gives tensors, and works on data and on constants alike."""
