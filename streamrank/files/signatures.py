"""Identifies a file's format from its first bytes."""

import json
import os
import re

from streamrank.common.errors import StreamrankError

GZIP_MAGIC = b"\x1f\x8b"
JSON, CSV, PARQUET, PREFLIB = "JSON", "CSV", "a Parquet file", "a PrefLib file"
WORKBOOK = "an Excel workbook or a zip archive"

# The formats that are not in _SUPPORTED are described with a remedy.
_SIGNATURES = {
    rb"PAR1": PARQUET,
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": WORKBOOK,
    rb"\x28\xb5\x2f\xfd": "compressed with zstd: unpack it into a pipe",
    rb"\xfd7zXZ": "compressed with xz: unpack it into a pipe",
    rb"BZh[1-9]1AY": "compressed with bzip2: unpack it into a pipe",
    rb"ARROW1\0|FEA1": "an Arrow IPC (Feather) file: convert it to Parquet",
    rb"SQLite format 3\0": "an SQLite database: export the table as CSV",
    rb"%PDF-": "a PDF document: export the table as CSV",
}
_TEXT_SIGNATURES = {
    r"""\{\s*(?:["'}]|$)|\[\s*(?:[]{]|$)|$""": JSON,
    r"(?:#.*+\s++)*# ?(?:DATA TYPE|ALTERNATIVE NAME \d+):": PREFLIB,
    r'(?:\[\w+ ".*"\]\s*){2}': "PGN: export the White, Black and Result tags as CSV columns",
    r"(?i)<(?:\?xml|!doctype html|html)": "XML or HTML: export the table as CSV",
    r"version https://git-lfs": "a Git LFS pointer: fetch the file with `git lfs pull`",
}
_SUFFIXES = {
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], JSON),
    **dict.fromkeys([".soc", ".soi", ".toc", ".toi"], PREFLIB),
}
_SUPPORTED = (JSON, PARQUET, PREFLIB, WORKBOOK)


def detect_format(name: str, head: bytes, encoding: str | None = None) -> str:
    """Return the format constant. Raise StreamrankError for a known, unsupported format."""
    text = head.decode(encoding or json.detect_encoding(head), "replace").lstrip()
    matches = [kind for pattern, kind in _SIGNATURES.items() if re.match(pattern, head)]
    matches += [kind for pattern, kind in _TEXT_SIGNATURES.items() if re.match(pattern, text)]
    if not matches:
        return _SUFFIXES.get(os.path.splitext(name.lower().removesuffix(".gz"))[1], CSV)
    if matches[0] not in _SUPPORTED:
        raise StreamrankError(f"{name} is {matches[0]}")
    return matches[0]


def require_json_lines(name: str, head: bytes) -> None:
    """Reject a table given to the service. Unidentified text may be a malformed first event."""
    kind = detect_format(name, head)
    if kind == CSV and not name.lower().removesuffix(".gz").endswith((".csv", ".tsv")):
        return
    if kind != JSON:
        raise StreamrankError(
            f"{name} is {kind}, but --input reads only JSON Lines events. Rank it with "
            "`streamrank fit`, or put it on a topic with `streamrank send`"
        )
