"""Escapes untrusted text, so that it cannot control the terminal."""

import re

# Control codes, line separators, bidirectional overrides and lone surrogates.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_controls(text: str) -> str:
    """Return `text` on one line, with control characters replaced by backslash escapes."""
    return _CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
