"""Distinguishes items that have the same name but different ids."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from streamrank.common.columns import DictionaryColumn
from streamrank.common.errors import OptionError
from streamrank.formats.tables.layouts import TableLayout
from streamrank.formats.tables.rows import RowChunk
from streamrank.formats.tables.value_parsing import ABSENT


def find_duplicate_names(chunks: Iterable[RowChunk], layout: TableLayout, source: str) -> set[str]:
    """Return the names that have several ids. `source` is the table's name, for errors."""
    ids_by_name: defaultdict[str, set[str]] = defaultdict(set)
    for rows, role in ((rows, role) for rows in chunks for role in layout.ids):
        for name, item_id in _pair_with_ids(rows, layout, role).values:
            if name is not None and item_id:
                ids_by_name[str(name)].add(item_id)
    duplicates = {name for name, ids in ids_by_name.items() if len(ids) > 1}
    if 2 * len(duplicates) > len(ids_by_name):  # the ids may identify rows or positions
        by_name = layout.format_role_flags(*layout.ids)
        raise OptionError(
            f"{source}: most names, such as {min(duplicates)!r}, have several ids. Give "
            f"{by_name} to rank the names, or {layout.format_flags(layout.ids)} to rank the ids"
        )
    return duplicates


def qualify_names(
    rows: RowChunk, layout: TableLayout, role: str, duplicates: set[str]
) -> DictionaryColumn:
    """Return the column of `role`, with each of `duplicates` as "name (id)"."""
    pairs = _pair_with_ids(rows, layout, role)
    names = [f"{n} ({i})" if i and str(n) in duplicates else n for n, i in pairs.values]
    return replace(pairs, values=names)


def _pair_with_ids(rows: RowChunk, layout: TableLayout, role: str) -> DictionaryColumn:
    names, ids = rows.cells[layout.roles[role]], rows.cells[layout.ids[role]]
    # pandas writes an integer column with a missing value as floats.
    texts = ["" if str(i).lower() in ABSENT else str(i).removesuffix(".0") for i in ids.values]
    keys, codes = np.unique(names.codes * len(texts) + ids.codes, return_inverse=True)
    pairs = (divmod(key, len(texts)) for key in keys.tolist())
    return DictionaryColumn([(names.values[name], texts[index]) for name, index in pairs], codes)
