"""Validates the registry's URLs, credentials and TLS settings. No error includes a secret."""

import base64
import re
import ssl
from collections.abc import Mapping
from urllib.parse import SplitResult, urlsplit

from pydantic import BaseModel, Field, ValidationError

from streamrank.common.credentials import LOOPBACK_HOSTS, load_ssl_context, read_secret
from streamrank.common.errors import OptionError
from streamrank.config.model_options import describe_unknown_key

_OWNER = "schema_registry"
_PRINTABLE_ASCII = re.compile(r"[!-~]+")
_CREDENTIAL_SOURCES = (
    "password",
    "password_file",
    "basic_auth_user_info",
    "basic_auth_user_info_file",
    "bearer_auth_token",
    "bearer_auth_token_file",
)


class _Options(BaseModel, coerce_numbers_to_str=True):
    username: str = ""
    password: str = ""
    password_file: str = ""
    basic_auth_user_info: str = ""
    basic_auth_user_info_file: str = ""
    bearer_auth_token: str = ""
    bearer_auth_token_file: str = ""
    bearer_auth_logical_cluster: str = Field("", pattern=r"^[!-~]*$")
    bearer_auth_identity_pool_id: str = Field("", pattern=r"^[!-~]*$")
    allow_plaintext: bool = False
    request_timeout_ms: int = Field(3000, gt=0, le=60_000)
    ssl_ca_location: str = ""
    ssl_certificate_location: str = ""
    ssl_key_location: str = ""
    ssl_key_password: str = ""
    ssl_key_password_file: str = ""
    ssl_crl_location: str = ""
    ssl_ciphers: str = ""
    ssl_check_hostname: bool = True


class RegistrySettings:
    """Rereads the secret and TLS files for each request, so that renewals take effect."""

    def __init__(self, url_list: str, settings: Mapping[str, object]) -> None:
        self._options = options = _parse_options(settings)
        urls = [_parse_url(url.strip()) for url in url_list.split(",")]
        self.urls = [url.geturl().rstrip("/") for url in urls]
        self.timeout_seconds = options.request_timeout_ms / 1000
        sources = [name for name in _CREDENTIAL_SOURCES if getattr(options, name)]
        if len(sources) > 1:
            names = " and ".join(sources).replace("_", ".")
            raise OptionError(f"the {_OWNER} settings {names} are mutually exclusive")
        if bool(options.username) != bool(options.password or options.password_file):
            raise OptionError(f"{_OWNER} needs both username, and password or password.file")
        hosts = {url.hostname for url in urls if url.scheme == "http"}
        if hosts and any(name.startswith("ssl_") for name in options.model_fields_set):
            raise OptionError(f"the ssl settings of {_OWNER} need an https schema_registry_url")
        if sources and not hosts.issubset(LOOPBACK_HOSTS) and not options.allow_plaintext:
            raise OptionError(
                "schema_registry_url must be https, since credentials are sent to it: to send them "
                f"unencrypted, set the {_OWNER} setting allow.plaintext"
            )
        self.build_headers()  # these two validate the files
        if any(url.scheme == "https" for url in urls):
            self.load_ssl_context()

    def build_headers(self) -> dict[str, str]:
        options = self._options
        headers = {
            "Accept": "application/vnd.schemaregistry.v1+json, application/json",
            "target-sr-cluster": options.bearer_auth_logical_cluster,
            "Confluent-Identity-Pool-Id": options.bearer_auth_identity_pool_id,
        }
        user_info = self._get_secret("basic_auth_user_info")
        if options.username:
            user_info = f"{options.username}:{self._get_secret('password')}"
        if user_info:
            encoded = base64.b64encode(user_info.encode(errors="surrogateescape")).decode()
            headers["Authorization"] = f"Basic {encoded}"
        elif token := self._get_secret("bearer_auth_token").strip():
            if not _PRINTABLE_ASCII.fullmatch(token):  # http.client's error would quote it
                raise OptionError(f"the {_OWNER} token must be printable ASCII, without spaces")
            headers["Authorization"] = f"Bearer {token}"
        return {name: value for name, value in headers.items() if value}

    def load_ssl_context(self) -> ssl.SSLContext:
        options = self._options
        arguments = {
            "ssl_cafile": options.ssl_ca_location,
            "ssl_certfile": options.ssl_certificate_location,
            "ssl_keyfile": options.ssl_key_location or None,
            "ssl_password": self._get_secret("ssl_key_password"),
            "ssl_crlfile": options.ssl_crl_location,
            "ssl_ciphers": options.ssl_ciphers,
            "ssl_check_hostname": options.ssl_check_hostname,
        }
        return load_ssl_context(arguments, _OWNER)

    def _get_secret(self, name: str) -> str:
        if path := getattr(self._options, f"{name}_file"):
            return read_secret(path, f"{name}_file", _OWNER)
        return str(getattr(self._options, name))


def _parse_options(settings: Mapping[str, object]) -> _Options:
    values = {}
    for key, value in settings.items():
        name = re.sub(r"[.-]", "_", key.strip().lower())
        if name not in _Options.model_fields:
            known_keys = [known.replace("_", ".") for known in _Options.model_fields]
            raise OptionError(f"{_OWNER}: {describe_unknown_key(key, known_keys)}")
        values[name] = value
    try:
        return _Options.model_validate(values)
    except ValidationError as error:
        details = error.errors()[0]
        key = str(details["loc"][0]).replace("_", ".")
        raise OptionError(f"{_OWNER} setting {key!r}: {details['msg']}") from None


def _parse_url(text: str) -> SplitResult:
    if "@" in text:
        raise OptionError(
            f"schema_registry_url must not hold credentials: set the {_OWNER} settings username "
            "and password"
        )
    try:
        url = urlsplit(text)
        is_valid = url.scheme in ("http", "https") and url.port != 0
        is_valid &= bool((url.hostname or "").encode("idna"))
    except ValueError:
        is_valid = False
    if not is_valid or url.query or url.fragment or not _PRINTABLE_ASCII.fullmatch(text):
        raise OptionError("schema_registry_url must be of the form https://HOST[:PORT][/PATH]")
    return url
