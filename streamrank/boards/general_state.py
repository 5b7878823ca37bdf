"""The optional sections of a State that hold general rows, and the coefficients of their terms.

A section is omitted when it would be empty, so the state of a board of plain pairs has none.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamrank.common.array_types import Floats, Ints
from streamrank.storage.general_rows import (
    GeneralRows,
    concatenate_general_rows,
    find_counted_rows,
    get_first_members,
    scale_general_rows,
    select_general_rows,
)
from streamrank.storage.general_table import GeneralTable
from streamrank.storage.general_updates import add_general_rows
from streamrank.storage.store import CountStore
from streamrank.storage.summation import LARGE_COUNT

GENERAL_PREFIX, DRAW_PREFIX = SECTION_PREFIXES = "general_", "draw_"
Arrays = Mapping[str, NDArray[Any]]


def copy_row_sections(store: CountStore) -> dict[str, GeneralRows]:
    """Copy the signed rows that have counts, by the prefix of their section."""
    tables = _get_tables(store)
    sections = {prefix: _copy_signed_rows(table) for prefix, table in tables.items() if len(table)}
    return {prefix: rows for prefix, rows in sections.items() if len(rows.draws)}


def export_general_arrays(
    store: CountStore, sections: Mapping[str, GeneralRows], item_indices: Ints | None
) -> dict[str, NDArray[Any]]:
    """Return the arrays of a state. `item_indices` renumbers the members, unless it is None."""
    arrays: dict[str, NDArray[Any]] = {}
    records = store.boards
    for prefix, rows in sections.items():
        if item_indices is not None:
            rows = rows._replace(members=item_indices[rows.members])
        arrays |= {prefix + name: array for name, array in rows._asdict().items()}
    if feature_count := store.coefficients.shape[1]:
        arrays["board_coefficients"] = coefficients = np.zeros((len(records), feature_count))
        coefficients[: len(store.coefficients)] = store.coefficients[: len(records)]
    if records["is_davidson"].any():
        arrays["board_tie_scores"] = records["tie_score"].copy()
    return arrays


def read_row_section(saved: Arrays, prefix: str) -> GeneralRows | None:
    """Return the rows of section `prefix`, or None if the state has none of its arrays."""
    if not any(prefix + name in saved for name in GeneralRows._fields):
        return None
    return GeneralRows(*(saved[prefix + name] for name in GeneralRows._fields))


def import_general_arrays(store: CountStore, saved: Arrays, item_factors: Floats) -> None:
    """Load the sections in `saved`, scaling each row's counts by its items' `item_factors`."""
    if store.coefficients.size and "board_coefficients" in saved:
        coefficients = saved["board_coefficients"][: len(store.coefficients)]
        store.coefficients[: len(coefficients)] = coefficients
    if "board_tie_scores" in saved:
        store.boards["tie_score"] = saved["board_tie_scores"]
    for prefix, table in _get_tables(store).items():
        if (rows := read_row_section(saved, prefix)) is None:
            continue
        if (item_factors != 1).any():
            rows = scale_general_rows(rows, item_factors[get_first_members(rows)])
        add_general_rows(store, table, rows)


def _get_tables(store: CountStore) -> dict[str, GeneralTable]:
    return {GENERAL_PREFIX: store.general, DRAW_PREFIX: store.pair_draws}


def _copy_signed_rows(table: GeneralTable) -> GeneralRows:
    """Copy the rows that have counts. A row with a large count is repeated, with its residuals."""
    rows, index = table.get_stored_rows(), table.index
    counted = select_general_rows(rows, find_counted_rows(rows))
    if max(max(counts.max(), -counts.min()) for counts in (rows.wins, rows.draws)) < LARGE_COUNT:
        return counted
    residuals = rows._replace(
        wins=np.where(abs(rows.wins) >= LARGE_COUNT, index.win_residuals[: len(rows.wins)], 0),
        draws=np.where(abs(rows.draws) >= LARGE_COUNT, index.draw_residuals[: len(rows.draws)], 0),
    )
    if not len(indices := find_counted_rows(residuals)):
        return counted
    return concatenate_general_rows([counted, select_general_rows(residuals, indices)])
