"""Loads secret files and TLS files for the adapters. `owner` names a settings table in errors."""

import re
import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from streamrank.common.errors import OptionError

LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")


def read_secret(path: str, setting: str, owner: str = "Kafka") -> str:
    """Return the text of the file at `path`, without trailing newlines."""
    # Errors omit `path`, which may be a secret that was passed by mistake.
    description = f"the file that the {owner} setting {setting.replace('_', '.')} names"
    try:
        secret = Path(path).read_text("utf-8-sig").rstrip("\r\n")
    except OSError as error:
        raise OptionError(f"cannot read {description}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise OptionError(f"{description} is not UTF-8 text") from None
    if not secret:
        raise OptionError(f"{description} is empty")
    return secret


def load_ssl_context(arguments: Mapping[str, Any], owner: str = "Kafka") -> ssl.SSLContext:
    """Build a client context from `arguments`, which have kafka-python's `ssl_*` names."""
    if arguments.get("ssl_keyfile") and not arguments.get("ssl_certfile"):
        raise OptionError(f"the {owner} setting ssl.key.location needs ssl.certificate.location")
    get_setting, context = arguments.get, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.check_hostname = get_setting("ssl_check_hostname", True)
    if ciphers := get_setting("ssl_ciphers"):
        _restrict_ciphers(context, ciphers, owner)
    # Errors name the setting and not its value, where a key may have been pasted by mistake.
    setting = "ssl.ca.location"
    suffix = "" if owner == "Kafka" else f" of {owner}"
    try:
        if get_setting("ssl_cafile"):
            context.load_verify_locations(get_setting("ssl_cafile"))
        else:
            context.load_default_certs()
        if get_setting("ssl_crlfile"):
            setting = "ssl.crl.location"
            context.load_verify_locations(get_setting("ssl_crlfile"))
            context.verify_flags |= ssl.VERIFY_CRL_CHECK_LEAF
        if certificate := get_setting("ssl_certfile"):
            setting = "ssl.certificate.location and ssl.key.location"
            # With a password of None, OpenSSL would prompt for one on the terminal.
            password = get_setting("ssl_password") or ""
            context.load_cert_chain(certificate, get_setting("ssl_keyfile"), lambda: password)
    except ssl.SSLError as error:
        hint = ", a matching key, and its ssl.key.password" if "key" in setting else ""
        raise OptionError(
            f"cannot load {setting}{suffix} ({error.reason or 'unreadable'}): use PEM format{hint}"
        ) from None
    except OSError as error:
        raise OptionError(f"cannot read {setting}{suffix}: {error.strerror}") from None
    return context


def _restrict_ciphers(context: ssl.SSLContext, ciphers: str, owner: str) -> None:
    """Limit `context` to `ciphers`.

    OpenSSL applies a cipher list only up to TLS 1.2, and Python cannot select TLS 1.3 suites.
    """
    tls13_suites = {c["name"] for c in context.get_ciphers() if c["protocol"] == "TLSv1.3"}
    names = set(re.split(r"[:, ]+", ciphers.strip(":, ")))
    if names.isdisjoint(tls13_suites):
        context.maximum_version = ssl.TLSVersion.TLSv1_2
    elif not names >= tls13_suites:
        raise OptionError(
            f"the {owner} setting ssl.ciphers must list all TLS 1.3 suites or none: "
            + ":".join(sorted(tls13_suites))
        )
    if names == tls13_suites:
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        return
    try:
        context.set_ciphers(ciphers)
    except ssl.SSLError:
        raise OptionError(
            f"the {owner} setting ssl.ciphers selects no cipher: expected an OpenSSL cipher list"
        ) from None
