"""The live page as one HTML document, with a content security policy that lists its assets.

Scripts and styles are inlined, because a browser sends no bearer token when it fetches them.
"""

import re
from base64 import b64encode
from functools import cache
from hashlib import sha256
from importlib.resources import files
from typing import NamedTuple

_ASSET_TAG = re.compile(r'<(script) src="(.+?)"></script>|<link rel="(style)sheet" href="(.+?)">')


class PageBundle(NamedTuple):
    html: bytes
    policy: str


@cache
def build_page_bundle() -> PageBundle:
    directory = files(__package__) / "page"
    hashes: dict[str, list[str]] = {"script": [], "style": []}

    def inline_asset(match: re.Match[str]) -> str:
        tag, name = filter(None, match.groups())
        text = (directory / name).read_text("utf-8")
        hashes[tag].append(f"'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'")
        return f"<{tag}>{text}</{tag}>"

    html = _ASSET_TAG.sub(inline_asset, (directory / "index.html").read_text("utf-8"))
    policy = [
        "default-src 'none'",
        *(f"{tag}-src {' '.join(sources)}" for tag, sources in hashes.items()),
        "connect-src 'self'",
        "img-src data:",
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
        "require-trusted-types-for 'script'",  # the browser then never parses an id as HTML
    ]
    return PageBundle(html.encode(), "; ".join(policy))
