"""Authentication options of the query API and the live page."""

import json
import re
from pathlib import Path

from pydantic import Field, SecretStr

from streamrank.common.errors import OptionError
from streamrank.config.model_options import OptionGroup

_TOKEN = re.compile(r"[!-~]{16,1024}")


class WebOptions(OptionGroup):
    """The bearer token. `http_token` has no flag, since other users can read a command line."""

    http_token: SecretStr | None = Field(
        None, description="The bearer token for the query API and the live page."
    )
    http_token_file: Path | None = Field(
        None, description="A file with the bearer token for the query API and the live page."
    )

    def read_token(self) -> str | None:
        """Return the token from `http_token` or `http_token_file`. Errors never include it."""
        if self.http_token is not None and self.http_token_file:
            raise OptionError("set either http_token or http_token_file, not both")
        if self.http_token_file:
            origin, text = str(self.http_token_file), _read_token_file(self.http_token_file)
        elif self.http_token is not None:
            origin, text = "http_token", self.http_token.get_secret_value()
        else:
            return None
        if not _TOKEN.fullmatch(token := text.strip()):
            raise OptionError(
                f"{origin} must hold one token of 16 to 1,024 ASCII characters without spaces, "
                "such as `openssl rand -hex 24` prints"
            )
        return token


def _read_token_file(path: Path) -> str:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise OptionError(f"http_token_file: cannot read {path}: {error.strerror}") from None
    return content.decode(json.detect_encoding(content), "replace")
