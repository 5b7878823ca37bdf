"""Validates TLS and SASL settings, reads secrets from files, and keeps them out of logs."""

import logging
import ssl
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from streamrank.common.credentials import load_ssl_context, read_secret
from streamrank.common.errors import OptionError
from streamrank.common.text import find_closest_name
from streamrank.kafka.auth.tokens import TOKEN_SETTINGS, create_token_provider
from streamrank.kafka.settings import convert_settings, normalize_name

_SECRET_FILES = {
    "sasl_password_file": "sasl_plain_password",
    "ssl_key_password_file": "ssl_password",
}
_EXTENSION_SETTINGS = (*_SECRET_FILES, *TOKEN_SETTINGS)
_PASSWORD_MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512")
_JAVA_ONLY = {
    "sasl_jaas": "set sasl.username and sasl.password",
    "ssl_truststore": "set ssl.ca.location to the CA certificate in PEM format",
    "ssl_keystore": "set ssl.certificate.location and ssl.key.location to PEM files",
    "ssl_endpoint_identification": "use ssl.check.hostname",
}

# At DEBUG level these log the client's settings and every request, including passwords and tokens.
_SECRET_LOGGERS = ("kafka.admin.client", "kafka.net.connection", "kafka.protocol.parser")


def _is_above_debug(record: logging.LogRecord) -> bool:
    return record.levelno > logging.DEBUG


class SecuritySettings:
    """The user's validated client settings. Error messages never include a secret."""

    def __init__(self, settings: Mapping[str, object]) -> None:
        self._extensions: dict[str, str] = {}
        library_settings = {}
        for key, value in settings.items():
            name = normalize_name(key)
            if name in _EXTENSION_SETTINGS:
                self._extensions[name] = str(value)
            else:
                _reject_unsupported_name(key, name)
                library_settings[key] = value
        self._client_settings = converted = convert_settings(library_settings)
        if token_provider := create_token_provider(self._extensions):
            converted["sasl_oauth_token_provider"] = token_provider
        if "sasl_oauth_token_provider" in converted:
            converted.setdefault("sasl_mechanism", "OAUTHBEARER")
        # With its default protocol, PLAINTEXT, the client would ignore the credentials.
        prefixes = {name.partition("_")[0] for name in (*converted, *self._extensions)}
        implied = "SASL_SSL" if "sasl" in prefixes else "SSL" if "ssl" in prefixes else "PLAINTEXT"
        self.protocol: str = converted.setdefault("security_protocol", implied)
        if self.protocol != "PLAINTEXT" or "proxy_url" in converted:
            for name in _SECRET_LOGGERS:
                logging.getLogger(name).addFilter(_is_above_debug)
        self.build_arguments()  # validates the settings

    def __str__(self) -> str:
        if not self.protocol.startswith("SASL"):
            return self.protocol
        return f"{self.protocol}, {self._client_settings['sasl_mechanism']}"

    def describe_unused_settings(self) -> str | None:
        """Return a warning about the settings that `security.protocol` disables, if any."""
        prefixes = tuple(f"{p}_" for p in ("ssl", "sasl") if p.upper() not in self.protocol)
        configured = (*self._client_settings, *self._extensions)
        if not (names := sorted(name for name in configured if name.startswith(prefixes))):
            return None
        return f"security.protocol={self.protocol} disables {', '.join(names).replace('_', '.')}"

    def reload_password(self) -> dict[str, str]:
        """Reread the password file for a new connection. The result is empty if that fails."""
        with suppress(OptionError):
            if path := self._extensions.get("sasl_password_file"):
                return {"sasl_plain_password": read_secret(path, "sasl_password_file")}
        return {}

    def build_arguments(self) -> dict[str, Any]:
        """Return the keyword arguments for a new client, rereading the secret files."""
        arguments = dict(self._client_settings)
        for name, secret in _SECRET_FILES.items():
            if name in self._extensions:
                arguments[secret] = read_secret(self._extensions[name], name)
        if self.protocol.startswith("SASL"):
            _prepare_sasl(arguments)
        if self.protocol.endswith("SSL") and "ssl_context" not in arguments:
            arguments["ssl_context"] = _ReloadingSslContext(arguments)
        return arguments


def _reject_unsupported_name(key: str, name: str) -> None:
    for prefix, remedy in _JAVA_ONLY.items():
        if name.startswith(prefix):
            raise OptionError(f"Kafka setting {key!r} is not supported: {remedy}")
    if closest := find_closest_name(name, _EXTENSION_SETTINGS, cutoff=0.9):
        suggestion = closest.replace("_", ".")
        raise OptionError(f"Kafka settings: unknown option {key!r}; did you mean {suggestion!r}?")


def _prepare_sasl(arguments: dict[str, Any]) -> None:
    mechanism = arguments.get("sasl_mechanism")
    if mechanism in _PASSWORD_MECHANISMS:
        user = arguments.get("sasl_plain_username")
        if not user or not arguments.get("sasl_plain_password"):
            raise OptionError(
                f"{mechanism} needs the Kafka settings sasl.username, and sasl.password or "
                "sasl.password.file"
            )
        if mechanism != "PLAIN":  # kafka-python omits the escaping of RFC 5802, section 5.1
            arguments["sasl_plain_username"] = user.replace("=", "=3D").replace(",", "=2C")
    elif mechanism == "OAUTHBEARER":
        if "sasl_oauth_token_provider" not in arguments:
            raise OptionError(
                "OAUTHBEARER needs one of the Kafka settings sasl.oauthbearer.token, "
                "sasl.oauthbearer.token.file and sasl.oauthbearer.token.endpoint.url"
            )
    elif mechanism not in ("GSSAPI", "AWS_MSK_IAM"):  # kafka-python validates these
        raise OptionError(
            f"set the Kafka setting sasl.mechanism to {', '.join(_PASSWORD_MECHANISMS)} "
            "or OAUTHBEARER"
        )


class _ReloadingSslContext:
    """An SSLContext proxy that reloads its files for each connection, so renewals take effect."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._arguments = dict(arguments)
        load_ssl_context(self._arguments)

    def wrap_socket(self, *arguments: Any, **options: Any) -> ssl.SSLSocket:
        return load_ssl_context(self._arguments).wrap_socket(*arguments, **options)
