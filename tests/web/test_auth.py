import pytest

from streamrank.common.errors import OptionError
from streamrank.config.settings import Settings
from tests.support import make_wins
from tests.web.serving import TOKEN, serve_events

PUBLIC_PATHS = ["/healthz", "/readyz", "/leaderz", "/metrics"]
PRIVATE_PATHS = ["/", "/api/v1/top", "/api/v1/status", "/openapi.json", "/schemas/event.json"]
ALL_INTERFACES = "0.0.0.0:0"  # the tests still connect through loopback
GAMES = make_wins("private-item", "b")


def get_statuses(service, paths, **headers):
    return {service.send_request(path, **headers).status for path in paths}


def test_a_public_address_without_a_token_serves_only_health_and_metrics():
    with serve_events(GAMES, ALL_INTERFACES) as service:
        assert get_statuses(service, PUBLIC_PATHS, host="ranker.example") == {200}
        assert get_statuses(service, [*PRIVATE_PATHS, "/metrics/../api/v1/top"]) == {403}
        assert get_statuses(service, PRIVATE_PATHS, authorization="Bearer ") == {403}
        assert "STREAMRANK_HTTP_TOKEN" in service.send_request("/").json["message"]


@pytest.mark.parametrize("address", [ALL_INTERFACES, "127.0.0.1:0"])
def test_a_token_is_required_except_for_health_and_metrics(address):
    with serve_events(GAMES, address, TOKEN) as service:
        assert get_statuses(service, PUBLIC_PATHS) == {200}
        for invalid in ("", TOKEN, f"Basic {TOKEN}", f"Bearer {TOKEN[:-1]}", "Bearer é"):
            assert get_statuses(service, PRIVATE_PATHS, authorization=invalid) == {401}
        page = service.send_request("/")
        assert page.headers["www-authenticate"].startswith("Bearer")
        assert "private-item" not in page.text and TOKEN not in page.text
        proxied = {"authorization": f"bearer {TOKEN}", "host": "ranker.example"}
        assert get_statuses(service, PRIVATE_PATHS + PUBLIC_PATHS, **proxied) == {200}


@pytest.mark.parametrize("address", [ALL_INTERFACES, "127.0.0.1:0"])
@pytest.mark.parametrize("token", [TOKEN, None])
def test_metrics_include_board_names_only_for_an_authorized_client(address, token):
    with serve_events(make_wins("a", "b", board="private-board"), address, token) as service:
        for authorization in ("", "Bearer invalid", f"Bearer {TOKEN}"):
            is_authorized = TOKEN in authorization if token else address != ALL_INTERFACES
            text = service.send_request("/metrics", authorization=authorization).text
            assert ("private-board" in text) == is_authorized
            assert "streamrank_events_total 1.0" in text and "process_resident_memory" in text


def test_on_loopback_a_foreign_host_name_gets_only_the_probes():
    with serve_events(GAMES) as service:
        for host in ("localhost:80", "LOCALHOST.", "127.0.0.1", "[::1]:9464"):
            assert get_statuses(service, PRIVATE_PATHS + PUBLIC_PATHS, host=host) == {200}
        for host in ("a.example:9464", "localhost.a.example", "127.0.0.1.a.example", "", "a:b:c"):
            assert get_statuses(service, [*PRIVATE_PATHS, "/metrics"], host=host) == {403}
            assert get_statuses(service, PUBLIC_PATHS[:3], host=host) == {200}


def test_every_response_has_a_strict_content_security_policy():
    with serve_events(GAMES) as service:
        for path in [*PRIVATE_PATHS, "/nothing"]:
            headers = service.send_request(path).headers
            policy = headers["content-security-policy"]
            assert policy.startswith("default-src 'none'") and "unsafe" not in policy
            assert headers["x-content-type-options"] == "nosniff"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_token_is_read_from_a_variable_or_a_file_in_any_encoding(tmp_path, encoding):
    (path := tmp_path / "token").write_text(f"{TOKEN}\r\n", encoding)
    assert Settings.from_sources({"http_token_file": path}, {}).web.read_token() == TOKEN
    settings = Settings.from_sources({}, {"STREAMRANK_HTTP_TOKEN": TOKEN})
    assert settings.web.read_token() == TOKEN and TOKEN not in repr(settings.web)


@pytest.mark.parametrize(
    "flags, expected_text",
    [
        ({"http_token": "secret"}, "16 to 1,024"),
        ({"http_token_file": "empty"}, "empty must hold one token"),
        ({"http_token_file": "absent"}, "cannot read absent"),
        ({"http_token_file": "empty", "http_token": TOKEN}, "not both"),
    ],
)
def test_an_invalid_token_option_is_rejected(tmp_path, monkeypatch, flags, expected_text):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").touch()
    with pytest.raises(OptionError, match=expected_text) as error:
        Settings.from_sources(flags, {}).web.read_token()
    assert "secret" not in str(error.value)
