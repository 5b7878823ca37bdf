"""Outages, unknown ids, credentials and TLS."""

import base64
import ssl
import traceback
import uuid

import pytest
import trustme

from streamrank.common.errors import OptionError, RegistryUnavailableError
from streamrank.formats.json_parser import JsonParser
from streamrank.formats.registry.parser import RegistryParser
from streamrank.formats.registry.protocols import UnknownSchemaError
from streamrank.schema_registry.client import RegistryClient
from streamrank.schema_registry.parsers import RegistryDecoderSource
from streamrank.schema_registry.settings import RegistrySettings
from tests.schema_registry.support import encode_frame, parse_columns, run_scripted_registry

SECRET = "s3cr3t"
EVENT = b'{"winner": "a"}'


class ManualClock:
    now = 0.0

    def __call__(self):
        return self.now


def build_client(url, **options):
    return RegistryClient(RegistrySettings(url, options))


def build_clocked_parser(url):
    clock, json_parser = ManualClock(), JsonParser(64)
    source = RegistryDecoderSource(RegistryClient(RegistrySettings(url, {}), clock), json_parser)
    return RegistryParser(source, json_parser, clock), clock


@pytest.mark.parametrize(
    "response",
    [(500, {}), (429, {}), (401, {}), (404, "a proxy"), (404, {"error_code": 0}), (200, "a page")],
)
def test_failure_raises_and_is_retried_after_a_backoff(scripted_registry, response):
    values = [scripted_registry.add_schema({}, "JSON") + EVENT]
    scripted_registry.override = lambda _: response
    parser, clock = build_clocked_parser(scripted_registry.url)
    for _ in range(3):
        with pytest.raises(RegistryUnavailableError):
            parse_columns(parser, values, "winner")
    assert len(scripted_registry.requests) == 1
    scripted_registry.override, clock.now = lambda _: None, 1
    assert parse_columns(parser, values, "winner") == ([["a"]], {})


def test_unreachable_url_fails_over_to_the_next(scripted_registry):
    with run_scripted_registry() as stopped:
        parser, clock = build_clocked_parser(f"{stopped.url}, {scripted_registry.url}")
    values = [scripted_registry.add_schema({}, "JSON") + EVENT]
    with pytest.raises(RegistryUnavailableError, match="refused"):
        parse_columns(parser, values, "winner")
    clock.now = 1
    assert parse_columns(parser, values, "winner") == ([["a"]], {})


def test_unknown_id_is_requested_once_until_its_entry_expires(scripted_registry):
    parser, clock = build_clocked_parser(scripted_registry.url)
    values = [encode_frame(1) + EVENT] * 500
    for clock.now in (0, 1, 60):
        _, errors = parse_columns(parser, values, "winner")
        assert len(errors) == 500 and "no schema id 1" in errors[0]
    assert len(scripted_registry.requests) == 1
    scripted_registry.add_schema({}, "JSON")
    assert parse_columns(parser, values, "winner") == ([["a"] * 500], {})


def test_many_unknown_ids_are_looked_up_over_several_calls(scripted_registry):
    parser, clock = build_clocked_parser(scripted_registry.url)
    values = [encode_frame(i) + EVENT for i in range(2, 252)]
    values.append(scripted_registry.add_schema({}, "JSON") + EVENT)
    with pytest.raises(RegistryUnavailableError, match="lookups continue"):
        parse_columns(parser, values, "winner")
    clock.now = 60
    columns, errors = parse_columns(parser, values, "winner")
    assert columns == [["a"]] and len(errors) == 250 and len(scripted_registry.requests) == 251


def test_guid_is_unknown_only_if_lookups_by_id_work(scripted_registry):
    client = build_client(scripted_registry.url)
    scripted_registry.override = lambda path: (404, {}) if "guids" in path else None
    with pytest.raises(UnknownSchemaError):
        client.fetch_schema(uuid.uuid4())
    scripted_registry.override = lambda _: (404, {})
    with pytest.raises(RegistryUnavailableError, match="check the path"):
        client.fetch_schema(uuid.uuid4())


def test_password_file_is_reread_for_each_request(scripted_registry, tmp_path):
    scripted_registry.add_schema({}, "JSON")
    (path := tmp_path / "password").write_text("old\n")
    client = build_client(scripted_registry.url, username="me", password_file=str(path))
    client.fetch_schema(1)
    path.write_text("new\n")
    client.fetch_schema(1)
    expected = [f"Basic {base64.b64encode(pair).decode()}" for pair in (b"me:old", b"me:new")]
    assert [header for _, header in scripted_registry.requests] == expected


def test_redirect_is_not_followed(scripted_registry):
    scripted_registry.override = lambda _: (307, {"message": SECRET})
    client = build_client(scripted_registry.url, **{"bearer.auth.token": SECRET})
    with pytest.raises(RegistryUnavailableError, match="redirects are not followed") as caught:
        client.fetch_schema(1)
    assert scripted_registry.requests == [("/schemas/ids/1", f"Bearer {SECRET}")]
    assert SECRET not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("url", "options", "message"),
    [
        (f"https://me:{SECRET}@registry.invalid", {}, "must not hold credentials"),
        (f"https://registry.invalid?key={SECRET}", {}, "must be of the form"),
        ("registry.invalid:8081", {}, "must be of the form"),
        ("http://registry.invalid", {"bearer.auth.token": SECRET}, "must be https"),
        ("http://registry.invalid", {"ssl.ca.location": SECRET}, "need an https"),
        ("https://registry.invalid", {"password": SECRET}, "needs both username"),
        ("https://registry.invalid", {"pasword": SECRET}, "did you mean"),
        ("https://registry.invalid", {"bearer.auth.token": f"{SECRET}\nx"}, "printable ASCII"),
        ("https://registry.invalid", {"bearer.auth.token.file": SECRET}, "cannot read"),
        ("https://registry.invalid", {"ssl.ca.location": SECRET}, "of schema_registry"),
        ("https://registry.invalid", {"request.timeout.ms": SECRET}, "integer"),
    ],
)
def test_invalid_settings_are_reported_without_secrets(url, options, message):
    with pytest.raises(OptionError, match=message) as caught:
        RegistrySettings(url, options)
    assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_mutual_tls_needs_the_ca_and_a_client_certificate(tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED
    ca_path, certificate_path = str(tmp_path / "ca.pem"), str(tmp_path / "client.pem")
    authority.cert_pem.write_to_path(ca_path)
    authority.issue_cert("client").private_key_and_cert_chain_pem.write_to_path(certificate_path)
    options = {"ssl.ca.location": ca_path, "ssl.certificate.location": certificate_path}
    with run_scripted_registry(context) as server:
        server.add_schema({}, "JSON")
        for name, value in options.items():
            with pytest.raises(RegistryUnavailableError):
                build_client(server.url, **{name: value}).fetch_schema(1)
        assert build_client(server.url, **options).fetch_schema(1).type == "JSON"
