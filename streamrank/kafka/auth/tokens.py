"""OAUTHBEARER token providers: a setting, a file, or an OAuth 2 token endpoint."""

import base64
import ssl
import threading
import time
from collections.abc import Callable, Mapping
from http.client import HTTPException
from urllib.error import HTTPError
from urllib.parse import quote_plus, urlencode, urlsplit
from urllib.request import Request, urlopen

import orjson
from kafka.net.sasl.oauth import AbstractTokenProvider

from streamrank.common.credentials import LOOPBACK_HOSTS, read_secret
from streamrank.common.errors import OptionError, StreamrankError

_PREFIX = "sasl_oauthbearer_"
_SOURCES = ("token", "token_file", "token_endpoint_url")
_CLIENT_OPTIONS = ("client_id", "client_secret", "client_secret_file", "scope", "extensions")
TOKEN_SETTINGS = (*(_PREFIX + name for name in (*_SOURCES, *_CLIENT_OPTIONS)), "https_ca_location")

_TIMEOUT_SECONDS = 4.0  # below the default bootstrap timeout
_RENEWAL_FRACTION = 0.8  # of a token's lifetime; a connection reauthenticates at 0.85 or later


class TokenError(StreamrankError):
    """The token endpoint returned no token. A retry may succeed unless `is_permanent`."""

    def __init__(self, message: str, is_permanent: bool = False) -> None:
        super().__init__(message)
        self.is_permanent = is_permanent


class _TokenProvider(AbstractTokenProvider):  # type: ignore[misc]
    def __init__(self, get_token: Callable[[], str], extensions: dict[str, str]) -> None:
        self._get_token, self._extensions = get_token, extensions

    def token(self) -> str:
        return self._get_token().strip()

    def extensions(self) -> dict[str, str]:
        return self._extensions


def create_token_provider(settings: Mapping[str, str]) -> _TokenProvider | None:
    """Return the provider that `settings` select, if any. It rereads a token file on each use."""
    options = {name.removeprefix(_PREFIX): value for name, value in settings.items()}
    sources = [name for name in _SOURCES if name in options]
    if len(sources) > 1:
        names = " and ".join((_PREFIX + name).replace("_", ".") for name in sources)
        raise OptionError(f"the Kafka settings {names} are mutually exclusive")
    pairs = [pair.partition("=") for pair in options.get("extensions", "").split(",") if pair]
    extensions = {key.strip(): value.strip() for key, _, value in pairs}
    if "token" in options:
        return _TokenProvider(lambda: options["token"], extensions)
    if "token_file" in options:
        setting = f"{_PREFIX}token_file"
        return _TokenProvider(lambda: read_secret(options["token_file"], setting), extensions)
    return _TokenProvider(_TokenEndpoint(options).get_token, extensions) if sources else None


class _TokenEndpoint:
    """The client credentials grant (RFC 6749, section 4.4). All clients share one token."""

    def __init__(self, options: Mapping[str, str]) -> None:
        self._options, self._lock = options, threading.Lock()
        self._token, self._renewal_time = "", 0.0
        try:
            url = urlsplit(options["token_endpoint_url"])
        except ValueError:
            url = urlsplit("")
        is_loopback = url.scheme == "http" and url.hostname in LOOPBACK_HOSTS
        if not (url.scheme == "https" or is_loopback) or not url.hostname or "@" in url.netloc:
            raise OptionError(
                "sasl.oauthbearer.token.endpoint.url must be of the form https://HOST/PATH, "
                "since the client's secret is sent to it"
            )
        has_secret = "client_secret" in options or "client_secret_file" in options
        if "client_id" not in options or not has_secret:
            raise OptionError(
                "a token endpoint needs the Kafka settings sasl.oauthbearer.client.id, and "
                "sasl.oauthbearer.client.secret or sasl.oauthbearer.client.secret.file"
            )
        self._name = f"the token endpoint at {url.netloc}"
        try:
            self._ssl_context = ssl.create_default_context(cafile=options.get("https_ca_location"))
        except OSError as error:
            raise OptionError(f"cannot load https.ca.location: {error.strerror}") from None

    def get_token(self) -> str:
        with self._lock:
            if (now := time.monotonic()) >= self._renewal_time:
                self._token, lifetime_seconds = self._fetch_token()
                self._renewal_time = now + _RENEWAL_FRACTION * lifetime_seconds
            return self._token

    def _fetch_token(self) -> tuple[str, float]:
        try:
            request = self._build_request()
            with urlopen(request, timeout=_TIMEOUT_SECONDS, context=self._ssl_context) as response:
                body = orjson.loads(response.read(1 << 20))
            return str(body["access_token"]), float(body.get("expires_in", 0))
        except HTTPError as error:
            message = f"{self._name} returned status {error.code}"
            if is_permanent := error.code in (400, 401, 403, 404):
                message += ": check the address, and the client's id, secret and scope"
            raise TokenError(message, is_permanent) from None
        except (OSError, HTTPException) as error:
            reason = getattr(error, "reason", type(error).__name__)
            raise TokenError(f"{self._name} could not be reached: {reason}") from None
        except (orjson.JSONDecodeError, LookupError, TypeError):
            raise TokenError(f"{self._name} returned a response with no access_token") from None

    def _build_request(self) -> Request:
        options = self._options
        secret = options.get("client_secret", "")
        if "client_secret_file" in options:
            secret = read_secret(options["client_secret_file"], f"{_PREFIX}client_secret_file")
        form = {"grant_type": "client_credentials"}
        if "scope" in options:
            form["scope"] = options["scope"]
        request = Request(options["token_endpoint_url"], urlencode(form).encode())
        user_pass = f"{quote_plus(options['client_id'])}:{quote_plus(secret)}"
        credentials = base64.b64encode(user_pass.encode())
        request.add_unredirected_header("Authorization", f"Basic {credentials.decode()}")
        return request
