"""Parses network addresses."""

import re

from streamrank.common.errors import OptionError

_ADDRESS = re.compile(r"(?:\[([\w:.%]+)\]|([\w.-]+))(?::([0-9]{1,5}))?")
_MAX_PORT = 65535


def parse_address(
    address: str, option_name: str, *, default_host: str = "", default_port: int = -1
) -> tuple[str, int]:
    """Return the host and port of `HOST:PORT` or `[IPV6]:PORT`.

    `PORT` and `:PORT` are valid only with `default_host`, and `HOST` only with `default_port`.
    Raises an OptionError that names `option_name` for any other form.
    """
    text = address.strip()
    if default_host and text.removeprefix(":").isdigit():
        text = f"{default_host}:{text.removeprefix(':')}"
    match = _ADDRESS.fullmatch(text)
    if not match or not 0 <= (port := int(match[3] or default_port)) <= _MAX_PORT:
        raise OptionError(f"{option_name}: {address!r} is not of the form HOST:PORT")
    return match[1] or match[2], port
