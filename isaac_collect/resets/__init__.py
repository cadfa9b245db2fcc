"""Reset inputs (start states), and the datasets that they come from.

Start with `dataset.py`, the user's rows. `sampler.py` hands them to the envs that reset, in the order that `order.py`
draws. `inputs.py` has the interface that the collector calls, and the inputs that need no dataset.

`sources.py` reads any source into the `Table` of `table.py`, with `columns.py` for Python objects and JSON, and
`csv_file.py` and `csv_cells.py` for text. `fields.py` picks the table's columns. `motions.py` uses the same readers for
reference motions.
"""
