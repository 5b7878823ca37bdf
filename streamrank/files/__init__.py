"""Reads events from files and data frames. The entry point is `sources.InputReader`.

JSON may contain events directly. Any other input is a table: its format yields `RowChunk`s, and the
`TableLayout` of its header converts them to events. Numba is not imported until events are decoded,
so DuckDB can group a large file while the kernels load.
"""
