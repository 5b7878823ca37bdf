"""TLS, mutual TLS and SASL against a real broker that has a listener for each."""

import base64
import json
import logging
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import trustme
from cryptography.hazmat.primitives import serialization
from kafka import admin as kafka_admin

from streamrank import SnapshotReader
from streamrank.common.errors import OptionError
from streamrank.config.settings import Settings
from streamrank.kafka import client as kafka_client
from streamrank.kafka.client import AuthenticationError, BrokerError, Connection, list_topics
from streamrank.service.checks import run_checks
from tests.broker import Broker, KafkaUnavailableError

PASSWORD, KEY_PASSWORD, CLIENT_SECRET = "correct-horse", "battery-staple", "open-sesame"
MODULES = "org.apache.kafka.common.security"
# Exceeds the test timeout, so a test fails if an authentication error waits for this timeout.
LONG_TIMEOUT = {"bootstrap.timeout.ms": 3_600_000}


def encode_pkcs8(certificate, password=None):
    key = serialization.load_pem_private_key(certificate.private_key_pem.bytes(), None)
    encryption = serialization.NoEncryption()
    if password:
        encryption = serialization.BestAvailableEncryption(password.encode())
    encoding, key_format = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return key.private_bytes(encoding, key_format, encryption)


def create_jwt(lifetime_seconds=600):
    """Return an unsigned JWT, which Kafka's default validator accepts."""
    claims = {"sub": "ranking", "iat": time.time() - 5, "exp": time.time() + lifetime_seconds}
    parts = [json.dumps(part).encode() for part in ({"alg": "none"}, claims)]
    return "".join(base64.urlsafe_b64encode(part).decode().rstrip("=") + "." for part in parts)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    directory, ca, other = tmp_path_factory.mktemp("tls"), trustme.CA(), trustme.CA()
    server, client = ca.issue_cert("127.0.0.1"), ca.issue_cert("ranking", common_name="ranking")
    untrusted = other.issue_cert("ranking")
    contents = {
        "ca": ca.cert_pem.bytes(),
        "other_ca": other.cert_pem.bytes(),
        "server": encode_pkcs8(server) + server.cert_chain_pems[0].bytes(),
        "certificate": client.cert_chain_pems[0].bytes(),
        "key": encode_pkcs8(client, KEY_PASSWORD),
        "untrusted": untrusted.private_key_and_cert_chain_pem.bytes(),
        "password": f"{PASSWORD}\r\n".encode("utf-8-sig"),  # with a BOM and CRLF
        "key_password": f"{KEY_PASSWORD}\n".encode(),
    }
    for name, content in contents.items():
        (directory / name).write_bytes(content)
    return {name: str(directory / name) for name in contents}


@pytest.fixture(scope="module")
def listeners(files):
    sasl = "listener.name.sasl"
    properties = {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": files["server"],
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": files["ca"],
        "listener.name.mutual.ssl.client.auth": "required",
        "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-512,OAUTHBEARER",
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS;User:ranking",
        "ssl.principal.mapping.rules": "RULE:^.*CN=([^,]*).*$/$1/,DEFAULT",
        "connections.max.reauth.ms": 2000,
        f"{sasl}.plain.sasl.jaas.config": (
            f'{MODULES}.plain.PlainLoginModule required user_ranking="{PASSWORD}";'
        ),
        f"{sasl}.scram-sha-512.sasl.jaas.config": f"{MODULES}.scram.ScramLoginModule required;",
        f"{sasl}.oauthbearer.sasl.jaas.config": (
            f"{MODULES}.oauthbearer.OAuthBearerLoginModule required "
            'unsecuredLoginStringClaim_sub="broker";'
        ),
    }
    user = ["--add-scram", f"SCRAM-SHA-512=[name=ranking,password={PASSWORD}]"]
    try:
        with Broker(properties, {"SASL": "SASL_SSL", "MUTUAL": "SSL"}, user) as broker:
            yield broker.addresses
    except KafkaUnavailableError as reason:
        pytest.skip(str(reason))


@pytest.fixture
def scram(files):
    return {
        "ssl.ca.location": files["ca"],
        "sasl.mechanism": "SCRAM-SHA-512",
        "sasl.username": "ranking",
        "sasl.password.file": files["password"],
    }


@pytest.fixture
def mutual(files):
    return {
        "ssl.ca.location": files["ca"],
        "ssl.certificate.location": files["certificate"],
        "ssl.key.location": files["key"],
        "ssl.key.password.file": files["key_password"],
    }


def run_command(settings, *arguments):
    names = {key: f"STREAMRANK_KAFKA_{key.upper().replace('.', '_')}" for key in settings}
    variables = {names[key]: str(value) for key, value in settings.items()}
    command = [sys.executable, "-m", "streamrank", *map(str, arguments)]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def set_password(listeners, user, password):
    credential = kafka_admin.UserScramCredentialUpsertion(user, "SCRAM_SHA_512", password)
    with closing(Connection(listeners["PLAINTEXT"]).create_admin()) as admin:
        assert admin.alter_user_scram_credentials([credential]) == {user: None}
    kafka_client.create_topics(Connection(listeners["PLAINTEXT"]), {f"after-{password}": {}})


def grant_permissions(listeners, user, *permissions):
    rules = [
        kafka_admin.ACL(
            f"User:{user}",
            "*",
            kafka_admin.ACLOperation[operation],
            kafka_admin.ACLPermissionType.ALLOW,
            kafka_admin.ResourcePattern(kafka_admin.ResourceType[kind], name),
        )
        for operation, kind, name in permissions
    ]
    with closing(Connection(listeners["PLAINTEXT"]).create_admin()) as admin:
        assert not admin.create_acls(rules)["failed"]
    # The broker applies changes in order, so the ACLs are active once a later topic exists.
    kafka_client.create_topics(
        Connection(listeners["PLAINTEXT"]), {f"after-{len(permissions)}-permissions": {}}
    )


def test_scram_works_with_only_the_documented_permissions(listeners, scram, topic, tmp_path):
    address, user, group = listeners["SASL"], "restricted", f"streamrank.{topic}.snapshots"
    kafka_client.send_values(
        Connection(address, scram), topic, [b'{"winner": "a", "loser": "b"}', b"{"]
    )
    set_password(listeners, user, PASSWORD)
    outputs = [f"{topic}.{name}" for name in ("snapshots", "weights", "dead", "state")]
    grant_permissions(
        listeners,
        user,
        *((operation, "TOPIC", name) for name in outputs for operation in ("CREATE", "WRITE")),
        ("READ", "TOPIC", topic),
        ("READ", "GROUP", group),
        ("WRITE", "TRANSACTIONAL_ID", group),
    )
    restricted = scram | {"sasl.username": user}
    flags = ["-b", address, "-t", topic, "--state-dir", tmp_path, "--http", "off", "--exit-at-end"]
    values = {"bootstrap_servers": address, "topic": topic, "state_dir": tmp_path}

    def find_errors():
        findings = run_checks(Settings.from_sources(values | {"kafka": restricted}, {}))
        return [finding.text for finding in findings if finding.level == "error"]

    run = run_command(restricted, "run", *flags)
    assert run.returncode == 0 and PASSWORD not in run.stderr, run.stderr
    assert f"cannot check whether {topic} is compacted" in run.stderr
    # A first start reads no state, so only the check shows that a restart would fail.
    assert find_errors()[0] == f"{topic}.state needs the READ permission, which this account lacks"
    grant_permissions(listeners, user, ("READ", "TOPIC", f"{topic}.state"))
    assert find_errors() == []
    with SnapshotReader(address, topic, scram) as reader:
        assert reader.latest().events == 1


def test_client_rereads_its_password_file(listeners, scram, tmp_path):
    path = tmp_path / "password"
    path.write_text("first")
    set_password(listeners, "changing", "first")
    settings = scram | {"sasl.username": "changing", "sasl.password.file": str(path)}
    with closing(Connection(listeners["SASL"], settings).create_admin()) as admin:
        cluster = admin.describe_cluster()["cluster_id"]
        set_password(listeners, "changing", "second")
        path.write_text("second")
        time.sleep(2.2)  # the broker ends a session after 2 s
        assert admin.describe_cluster()["cluster_id"] == cluster


def test_send_run_and_read_work_over_mutual_tls(listeners, mutual, topic, tmp_path):
    address, settings = listeners["MUTUAL"], mutual
    events = [b'{"winner": "a", "loser": "b", "id": %d}' % index for index in range(20_000)]
    kafka_client.send_values(Connection(address, settings), topic, events)
    flags = ["-b", address, "-t", topic, "--state-dir", tmp_path]
    run = run_command(settings, "run", *flags, "--exit-at-end", "--http", "off")
    assert run.returncode == 0, run.stderr
    with SnapshotReader(address, topic, settings) as reader:
        snapshot = reader.latest()
    assert (snapshot.events, snapshot.top(1)[0].item) == (20_000, "a")
    assert KEY_PASSWORD not in run.stderr


def test_service_exits_on_a_wrong_password_without_logging_it(listeners, scram, tmp_path):
    del scram["sasl.password.file"]
    flags = ["-b", listeners["SASL"], "-t", "any", "--state-dir", tmp_path, "--http", "off"]
    run = run_command(scram | LONG_TIMEOUT | {"sasl.password": "hunter2"}, "run", *flags)
    assert run.returncode == 1
    assert "the broker rejected the credentials" in run.stderr
    assert "hunter2" not in run.stderr and "Traceback" not in run.stderr


@pytest.mark.parametrize(
    "create_client",
    [Connection.create_consumer, Connection.create_producer, Connection.create_admin],
)
def test_unknown_ca_fails_immediately_and_leaks_no_thread(listeners, files, scram, create_client):
    before = set(threading.enumerate())
    settings = scram | LONG_TIMEOUT | {"ssl.ca.location": files["other_ca"]}
    connection = Connection(listeners["SASL"], settings)
    with pytest.raises(AuthenticationError, match=r"certificate is not trusted.*ssl\.ca\.location"):
        create_client(connection)
    assert set(threading.enumerate()) <= before


def test_certificates_and_host_names_are_verified_by_default(listeners, scram):
    by_name = listeners["SASL"].replace("127.0.0.1", "localhost")
    with pytest.raises(AuthenticationError, match="a host name that the certificate lists"):
        list_topics(Connection(by_name, scram | LONG_TIMEOUT))
    del scram["ssl.ca.location"]
    with pytest.raises(AuthenticationError, match="not trusted"):
        SnapshotReader(listeners["SASL"], "any", scram | LONG_TIMEOUT)


def test_mutual_tls_needs_a_certificate_from_the_brokers_ca(listeners, files):
    base_settings = {"ssl.ca.location": files["ca"]} | LONG_TIMEOUT
    for extra in ({}, {"ssl.certificate.location": files["untrusted"]}):
        with pytest.raises(AuthenticationError, match="requires a client certificate"):
            list_topics(Connection(listeners["MUTUAL"], base_settings | extra))


def test_only_a_cipher_in_ssl_ciphers_is_negotiated(listeners, mutual):
    expected = "ECDHE-ECDSA-AES128-GCM-SHA256"
    connection = Connection(listeners["MUTUAL"], mutual | {"ssl.ciphers": expected})
    with closing(connection.create_admin()) as admin:
        admin.list_topics()
        sockets = [entry.transport._sock for entry in admin._manager._conns.values()]
        assert {entry.cipher()[0] for entry in sockets} == {expected}
    for ciphers in ("no-such-cipher", "TLS_AES_256_GCM_SHA384"):
        with pytest.raises(OptionError, match=r"ssl\.ciphers"):
            Connection(listeners["MUTUAL"], mutual | {"ssl.ciphers": ciphers})


def test_the_wrong_mechanism_or_protocol_is_named(listeners, scram, mutual):
    with pytest.raises(AuthenticationError, match=r"does not offer this sasl\.mechanism"):
        list_topics(Connection(listeners["SASL"], scram | {"sasl.mechanism": "SCRAM-SHA-256"}))
    with pytest.raises(AuthenticationError, match="does not use SASL"):
        list_topics(Connection(listeners["MUTUAL"], scram | mutual))
    for listener, settings in (("SASL", {}), ("PLAINTEXT", mutual)):
        with pytest.raises(BrokerError, match=r"security\.protocol is that of its listener"):
            list_topics(Connection(listeners[listener], settings | {"bootstrap.timeout.ms": 300}))


def test_unanswered_tls_handshake_times_out(mutual):
    with socket.create_server(("127.0.0.1", 0)) as silent_server:
        address = f"127.0.0.1:{silent_server.getsockname()[1]}"
        with pytest.raises(BrokerError, match="no Kafka broker answered"):
            list_topics(Connection(address, mutual | {"bootstrap.timeout.ms": 200}))


def test_debug_logs_contain_no_secret(listeners, files, scram, caplog, topic):
    token = create_jwt()
    bearer = {"ssl.ca.location": files["ca"], "sasl.oauthbearer.token": token}
    with caplog.at_level(logging.DEBUG):
        for settings in (scram, scram | {"sasl.mechanism": "PLAIN"}, bearer):
            connection = Connection(listeners["SASL"], settings)
            assert kafka_client.send_values(connection, topic, [b"{}"]) == 1
            connection.create_consumer().close()
            logging.debug("%r %s", connection, connection.security)
    assert "Authenticated" in caplog.text
    assert PASSWORD not in caplog.text and token not in caplog.text


def test_reauthentication_uses_the_renewed_token_file(listeners, files, tmp_path):
    path = tmp_path / "token"
    path.write_text(create_jwt(lifetime_seconds=-60))
    settings = {"ssl.ca.location": files["ca"], "sasl.oauthbearer.token.file": str(path)}
    connection = Connection(listeners["SASL"], settings | LONG_TIMEOUT)
    with pytest.raises(AuthenticationError, match="rejected the credentials"):
        connection.create_admin()
    expiry = time.time() + 3
    path.write_text(create_jwt(lifetime_seconds=3))
    with closing(connection.create_admin()) as admin:
        topics = admin.list_topics()
        path.write_text(create_jwt() + "\n")
        while time.time() < expiry + 0.5:
            time.sleep(0.5)
        assert sorted(admin.list_topics()) == sorted(topics)


@pytest.fixture
def token_endpoint():
    requests = []

    class TokenHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(self.rfile.read(int(self.headers["Content-Length"])))
            expected = base64.b64encode(f"ranking:{CLIENT_SECRET}".encode()).decode()
            self.send_response(200 if self.headers["Authorization"] == f"Basic {expected}" else 401)
            self.end_headers()
            self.wfile.write(json.dumps({"access_token": create_jwt(), "expires_in": 600}).encode())

    with HTTPServer(("127.0.0.1", 0), TokenHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield f"http://127.0.0.1:{server.server_port}/token", requests
        server.shutdown()


def test_a_token_is_fetched_once_with_the_clients_credentials(listeners, files, token_endpoint):
    url, requests = token_endpoint
    settings = LONG_TIMEOUT | {
        "ssl.ca.location": files["ca"],
        "sasl.oauthbearer.token.endpoint.url": url,
        "sasl.oauthbearer.client.id": "ranking",
        "sasl.oauthbearer.client.secret": CLIENT_SECRET,
        "sasl.oauthbearer.scope": "kafka",
    }
    connection = Connection(listeners["SASL"], settings)
    assert list_topics(connection) == list_topics(connection)
    assert requests == [b"grant_type=client_credentials&scope=kafka"]
    invalid_settings = settings | {"sasl.oauthbearer.client.secret": "hunter2"}
    with pytest.raises(AuthenticationError, match="returned status 401"):
        list_topics(Connection(listeners["SASL"], invalid_settings))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"sasl.password": "hunter2"}, "set the Kafka setting sasl.mechanism"),
        ({"sasl.mechanism": "PLAIN", "sasl.password": "hunter2"}, "needs .* sasl.username"),
        ({"sasl.password.file": "hunter2"}, "sasl.password.file names: No such file"),
        ({"sasl.pasword.file": "hunter2"}, "did you mean 'sasl.password.file'"),
        ({"sasl.jaas.config": "password=hunter2"}, "set sasl.username and sasl.password"),
        ({"sasl.mechanism": "OAUTHBEARER"}, "needs one of"),
        ({"sasl.oauthbearer.token.endpoint.url": "http://a.invalid/hunter2"}, "https://HOST"),
        ({"ssl.ca.location": "hunter2"}, "cannot read ssl.ca.location"),
        ({"ssl.ca.location": __file__}, "use PEM format"),
        ({"ssl.key.location": "hunter2"}, "needs ssl.certificate.location"),
    ],
)
def test_invalid_security_setting_is_rejected_before_connecting(settings, expected):
    with pytest.raises(OptionError, match=expected) as caught:
        Connection("127.0.0.1:1", settings)
    assert "hunter2" not in str(caught.value)


def test_encrypted_key_without_a_password_raises_instead_of_prompting(mutual):
    del mutual["ssl.key.password.file"]
    with pytest.raises(OptionError, match=r"ssl\.key\.password"):
        Connection("127.0.0.1:1", mutual)
