"""Substring search over a catalogue's ids, ignoring case and accents."""

import re
import threading
import unicodedata
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from streamrank.common.array_types import Flags, Ints
from streamrank.snapshot import Catalogue

_CHUNK_SIZE = 16384  # ids per step, so that a block fits in the CPU cache
_PADDING = b"\xff"  # never occurs in UTF-8
# Accents, Hebrew points and Arabic vowel marks. The marks of other scripts distinguish letters.
_ACCENTS = re.compile(
    "[\u0300-\u036f\u1ab0-\u1aff\u1dc0-\u1dff\ufe20-\ufe2f\u05b0-\u05bd\u064b-\u0652]"
)
# These letters have no Unicode decomposition.
_BASE_LETTERS = dict(zip("øłđðħŧ\u0131", "olddhti", strict=True)) | {"æ": "ae", "œ": "oe"}
_UNDECOMPOSED = re.compile(f"[{''.join(_BASE_LETTERS)}]")


def fold_text(text: str) -> str:
    """Return `text` without distinctions of case, accents and compatibility forms."""
    if text.isascii():
        return text.lower()
    text = _ACCENTS.sub("", unicodedata.normalize("NFKD", text).casefold())
    return unicodedata.normalize("NFC", _UNDECOMPOSED.sub(lambda m: _BASE_LETTERS[m[0]], text))


def _encode_folded(text: str) -> bytes:
    return fold_text(text).encode(errors="surrogatepass")


class _Block(NamedTuple):
    """Folded ids of similar length, transposed, so that one comparison covers all of them."""

    slots: Ints  # each id's index in the catalogue
    characters: NDArray[np.uint8]  # shape (width, ids)


class SearchIndex:
    """Indexes an append-only list of names on demand. Thread-safe."""

    def __init__(self, names: list[str]) -> None:
        self._names = names
        self._chunks: list[list[_Block]] = []
        self._name_count = 0
        self._lock = threading.Lock()

    def index_full_chunks(self) -> None:
        """Index all but the last names, so that the next search has little to index."""
        self._index_names(len(self._names) // _CHUNK_SIZE * _CHUNK_SIZE)

    def find_matches(self, text: str) -> Flags:
        """Return whether each name contains `text`, by index in the catalogue."""
        chunks, name_count = self._index_names(len(self._names))
        is_match = np.zeros(name_count, np.bool_)
        if pattern := _encode_folded(text):
            for blocks in chunks:
                for block in blocks:
                    if (is_found := _search_block(block.characters, pattern)) is not None:
                        is_match[block.slots] = is_found
        return is_match

    def find_equal_slots(self, text: str) -> Ints:
        """Return the catalogue indices of the names that equal `text` after folding."""
        pattern = np.frombuffer(_encode_folded(text), np.uint8)
        slots, length = [np.zeros(0, np.int64)], len(pattern)
        for blocks in self._index_names(len(self._names))[0]:
            for block_slots, characters in blocks:
                if not 0 < length <= len(characters):
                    continue
                is_candidate = characters[length - 1] == pattern[-1]
                if length < len(characters):
                    is_candidate &= characters[length] == _PADDING[0]
                if len(columns := np.flatnonzero(is_candidate)):
                    is_equal = (characters[:length].take(columns, 1) == pattern[:, None]).all(0)
                    slots.append(block_slots[columns[is_equal]])
        return np.concatenate(slots)

    def _index_names(self, name_count: int) -> tuple[list[list[_Block]], int]:
        """Index at least `name_count` names. Return the chunks and the number of names in them."""
        with self._lock:
            while self._name_count < name_count:
                del self._chunks[self._name_count // _CHUNK_SIZE :]  # a partial chunk is rebuilt
                start = len(self._chunks) * _CHUNK_SIZE
                names = self._names[start : start + _CHUNK_SIZE]
                self._chunks.append(_build_blocks(names, start))
                self._name_count = start + len(names)
            return list(self._chunks), self._name_count


_INDEX_BY_CATALOGUE: WeakKeyDictionary[Catalogue, SearchIndex] = WeakKeyDictionary()


def get_search_index(catalogue: Catalogue) -> SearchIndex:
    """Return the index that all snapshots of `catalogue` share. It is freed with `catalogue`."""
    return _INDEX_BY_CATALOGUE.setdefault(catalogue, SearchIndex(catalogue.names))


def _build_blocks(names: list[str], first_slot: int) -> list[_Block]:
    """Group `names` by the logarithm of their length, which bounds the padding."""
    folded = list(map(_encode_folded, names))
    lengths = np.fromiter(map(len, folded), np.int64, len(folded))
    groups = np.ceil(np.log2(lengths.clip(min=16)))
    blocks = []
    for group in np.unique(groups):
        indices = np.flatnonzero(groups == group)
        width = int(lengths[indices].max())
        padded = b"".join([folded[index].ljust(width, _PADDING) for index in indices.tolist()])
        characters = np.frombuffer(padded, np.uint8).reshape(len(indices), width).T.copy()
        blocks.append(_Block(first_slot + indices, characters))
    return blocks


def _search_block(characters: NDArray[np.uint8], pattern: bytes) -> Flags | None:
    """Return whether each column of `characters` contains `pattern`, or None if none does."""
    if (start_count := len(characters) - len(pattern) + 1) <= 0:
        return None
    # Row r of `is_match`: whether the bytes of `pattern` so far occur at offset `first_start` + r.
    first_start, is_match = 0, characters[:start_count] == pattern[0]
    for index in range(1, len(pattern)):
        if index & (index - 1) == 0:  # at each power of 2, drop the outer offsets without a match
            if not len(rows := np.flatnonzero(is_match.any(axis=1))):
                return None
            first_start, is_match = first_start + rows[0], is_match[rows[0] : rows[-1] + 1]
        offset = first_start + index
        is_match &= characters[offset : offset + len(is_match)] == pattern[index]
    return np.asarray(is_match.any(axis=0))
