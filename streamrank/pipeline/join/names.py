"""Interns the ids of items and boards, so that the join's tables hold only their indices."""

from collections.abc import Sequence

import numpy as np

from streamrank.common.array_types import Ints
from streamrank.common.jit import jit_no_alloc
from streamrank.events.flattening import TokenBuffer, tokenize_strings
from streamrank.storage.hashing import Words, create_hash_table, find_key, insert_key, reserve_keys

_MIN_NEW_NAMES = 1024  # per kernel call
_NAME_BYTES = 100  # a str of 40 bytes, and its list entry


class NameTable:
    def __init__(self, names: Sequence[str] = ()) -> None:
        self.names: list[str] = []
        self._table = create_hash_table()
        self.encode_tokens(tokenize_strings(names), len(names))

    @property
    def nbytes(self) -> int:
        return self._table.nbytes + _NAME_BYTES * len(self.names)

    def encode_tokens(self, tokens: TokenBuffer, token_count: int) -> Ints:
        """Return the index in `names` of each of the first `token_count` tokens."""
        indices, start = np.empty(token_count, np.int64), 0
        while start < token_count:
            new_tokens = np.empty(_MIN_NEW_NAMES + len(self.names) // 8, np.int64)
            self._table = reserve_keys(self._table, len(self.names) + len(new_tokens))
            start, new_count = _intern_tokens(
                self._table, len(self.names), tokens.fingerprints, start, indices, new_tokens
            )
            self.names += tokens.decode_strings(new_tokens[:new_count])
        return indices


@jit_no_alloc
def _intern_tokens(
    table: Words, name_count: int, fingerprints: Words, start: int, indices: Ints, new_tokens: Ints
) -> tuple[int, int]:
    """Fill `indices` until `new_tokens` is full. Return the next token and the new token count."""
    new_count = 0
    for token in range(start, len(indices)):
        index = find_key(table, fingerprints[token, 0], fingerprints[token, 1])
        if index < 0:
            if new_count == len(new_tokens):
                return token, new_count
            index, new_tokens[new_count] = name_count + new_count, token
            insert_key(table, fingerprints[token, 0], fingerprints[token, 1], index)
            new_count += 1
        indices[token] = index
    return len(indices), new_count
