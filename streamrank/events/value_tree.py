"""An index of JSON values in arrays, built from the MessagePack that msgspec has encoded.

That encoder is the only source of the bytes, so the kernels do not validate them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import uint64

from streamrank.common.array_types import Bytes, Flags, Ints
from streamrank.common.byte_copy import copy_bytes
from streamrank.common.jit import jit_inline, jit_no_alloc
from streamrank.events.cells import ABSENT, FALSE, FLOAT, INTEGER, LIST, NULL, OTHER, TEXT, TRUE

ABSENT_NODE, NULL_NODE, FIRST_ROW_NODE = range(3)
_MAX_DEPTH = 32


class ValueTree(NamedTuple):
    """One node per value. The children of a node are consecutive.

    An object has the kind OTHER, and its children are each key followed by its value.
    """

    data: Bytes
    kinds: Bytes
    references: Ints  # a string's offset in `data`, the first child, an integer or a float's bits
    sizes: Ints  # the byte count of a string, or the child count; int32


def build_tree(data: bytearray, row_count: int) -> ValueTree | None:
    """Index consecutive arrays with `row_count` elements in total, which become the rows.

    Returns None if a value nests deeper than _MAX_DEPTH, or is an integer outside int64.
    """
    arrays: Any = (np.empty(FIRST_ROW_NODE + len(data), t) for t in (np.uint8, np.int64, np.int32))
    tree = ValueTree(np.frombuffer(data, np.uint8), *arrays)
    return tree if _index_values(tree, row_count, np.empty((_MAX_DEPTH, 2), np.int64)) else None


def find_members(tree: ValueTree, nodes: Ints, keys: Sequence[str]) -> dict[str, Ints]:
    """Return the value node of each key in each of `nodes`. A key that none has is omitted."""
    encoded = [key.encode() for key in keys]
    text, bounds = np.frombuffer(b"".join(encoded), np.uint8), np.cumsum([0, *map(len, encoded)])
    members, is_found = np.empty((len(keys), len(nodes)), np.int64), np.zeros(len(keys), np.bool_)
    _match_keys(tree, nodes, text, bounds, members, is_found)
    return {keys[index]: members[index] for index in np.flatnonzero(is_found).tolist()}


@jit_inline
def _read_unsigned(data: Bytes, position: int, size: int) -> int:
    number = 0
    for offset in range(size):
        number = (number << 8) | data[uint64(position + offset)]
    return number


@jit_inline
def read_header(data: Bytes, position: int) -> tuple[int, int, int]:
    """Return a value's kind, its size or numeric value, and the position after its header."""
    tag, position = _read_unsigned(data, position, 1), position + 1
    if 0xA0 <= tag < 0xC0:
        return TEXT, tag & 0x1F, position
    if 0x80 <= tag < 0xA0:
        return OTHER if tag < 0x90 else LIST, tag & 0x0F, position
    if tag < 0x80 or tag >= 0xE0:
        return INTEGER, tag if tag < 0x80 else tag - 0x100, position
    if tag <= 0xC3:
        return NULL if tag == 0xC0 else FALSE if tag == 0xC2 else TRUE, 0, position
    if tag <= 0xC6:  # bytes, which JSON never gives
        size = 1 << (tag & 3)
        return TEXT, _read_unsigned(data, position, size), position + size
    if tag == 0xCB:
        return FLOAT, _read_unsigned(data, position, 8), position + 8
    if tag <= 0xD3:
        size = 1 << (tag & 3)
        number, shift = _read_unsigned(data, position, size), 64 - 8 * size
        if tag >= 0xD0:
            return INTEGER, (number << shift) >> shift, position + size
        return INTEGER if number >= 0 else ABSENT, number, position + size
    size = 1 << (tag - 0xD9) if tag <= 0xDB else 2 << (tag & 1)
    kind = TEXT if tag <= 0xDB else LIST if tag <= 0xDD else OTHER
    return kind, _read_unsigned(data, position, size), position + size


@jit_no_alloc
def _index_values(tree: ValueTree, row_count: int, stack: Ints) -> bool:
    data, kinds, references, sizes = tree
    for constant, constant_kind in ((ABSENT_NODE, ABSENT), (NULL_NODE, NULL)):
        kinds[constant], references[constant], sizes[constant] = constant_kind, 0, 0
    node = end = FIRST_ROW_NODE
    node_count, position, depth = FIRST_ROW_NODE + row_count, 0, 0
    while position < len(data):
        while node == end and depth:
            depth -= 1
            node, end = stack[depth, 0], stack[depth, 1]
        kind, number, position = read_header(data, position)
        if node == end:  # the next array of rows
            end += number
            continue
        index, node = uint64(node), node + 1
        kinds[index] = kind
        if kind == TEXT:
            references[index], sizes[index] = position, number
            position += number
        elif kind == LIST or kind == OTHER:  # noqa: SIM109 (a tuple is slower in a kernel)
            if depth == len(stack):
                return False
            stack[depth, 0], stack[depth, 1] = node, end
            node, depth = node_count, depth + 1
            end = node_count = node + (number if kind == LIST else 2 * number)
            references[index], sizes[index] = node, end - node
        elif kind == ABSENT:
            return False
        else:
            references[index], sizes[index] = number, 0
    return True


@jit_no_alloc
def _match_keys(
    tree: ValueTree, nodes: Ints, text: Bytes, bounds: Ints, members: Ints, is_found: Flags
) -> None:
    """Fill the rows of `members` for the keys that occur, and mark those in `is_found`."""
    key_count = len(members)
    for row in range(len(nodes)):
        node, key = uint64(nodes[row]), 0
        if tree.kinds[node] != OTHER:
            continue
        first = tree.references[node]
        for child in range(first, first + tree.sizes[node], 2):
            start, size = tree.references[uint64(child)], tree.sizes[uint64(child)]
            for _ in range(key_count):  # from the last match, since objects share a key order
                candidate, key = uint64(key), key + 1 if key + 1 < key_count else 0
                key_start = bounds[candidate]
                if bounds[candidate + uint64(1)] - key_start != size:
                    continue
                offset = 0
                while (
                    offset < size
                    and text[uint64(key_start + offset)] == tree.data[uint64(start + offset)]
                ):
                    offset += 1
                if offset == size:
                    if not is_found[candidate]:
                        is_found[candidate] = True
                        for other_row in range(len(nodes)):
                            members[candidate, other_row] = ABSENT_NODE
                    members[candidate, row] = child + 1
                    break


@jit_no_alloc
def list_children(tree: ValueTree, nodes: Ints, children: Ints) -> None:
    count = uint64(0)
    for node in nodes:
        first = tree.references[uint64(node)]
        for child in range(first, first + tree.sizes[uint64(node)]):
            children[count] = child
            count += uint64(1)


@jit_no_alloc
def copy_strings(tree: ValueTree, nodes: Ints, text: Bytes, ends: Ints) -> None:
    """Write the string of each of `nodes` to `text`, followed by a NUL."""
    end = 0
    for index in range(len(nodes)):
        node = uint64(nodes[index])
        copy_bytes(text, end, tree.data, tree.references[node], tree.sizes[node])
        end += tree.sizes[node] + 1
        text[uint64(end - 1)], ends[index] = 0, end
