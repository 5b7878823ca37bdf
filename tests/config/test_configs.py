"""Tests the example configuration files and the deployment manifests."""

import json
import re
from pathlib import Path

import numpy as np
import orjson
import pytest
import trustme
import yaml

from streamrank.boards import LocalBoardSet
from streamrank.config.settings import Settings
from streamrank.formats.mapped_events import create_deserializer
from streamrank.kafka.client import Connection
from streamrank.schema_registry import create_parser

ROOT = Path(__file__).parents[2]
EXAMPLES = sorted((ROOT / "configs").glob("*.toml"))
DOCKER = ROOT / "docker"


def read_manifests(name):
    return {entry["kind"]: entry for entry in yaml.safe_load_all((DOCKER / name).read_text())}


def read_image_variables():
    return dict(re.findall(r"(STREAMRANK_\w+)=(\S+)", (DOCKER / "Dockerfile").read_text()))


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_example_config_loads_and_accepts_the_events_in_its_comments(path):
    settings = Settings.from_sources({}, {}, path)
    settings.validate_for_service()
    Connection(settings.get_required("bootstrap_servers"), settings.service.kafka)
    events = list(map(json.loads, re.findall(r"^#.*?(\{.*\})", path.read_text(), re.MULTILINE)))
    assert events
    boards = LocalBoardSet(settings.model, settings.boards, settings.store)
    parser = create_parser(settings, settings.inputs[0].format)
    values, time_caps = list(map(orjson.dumps, events)), np.full(len(events), 1.8e9)
    deserializer = create_deserializer(settings.inputs, settings.task.max_nesting, parser)
    decoded = deserializer.decode_values(values, time_caps, True, 100)
    applied = boards.apply_events(decoded.events)
    join_row_count = len(decoded.impressions or ()) + len(decoded.clicks or ())
    update_count = sum(event.get("op") == "u" for event in events)  # each is two events
    assert applied.event_count + join_row_count == len(events) + update_count
    assert (applied.rejections, len(decoded.excluded)) == ([], 0)


def test_compose_file_mounts_existing_files_and_binds_only_to_loopback():
    services = yaml.safe_load((DOCKER / "compose.yaml").read_text())["services"]
    for service in services.values():
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", []))
        sources = [volume.partition(":")[0] for volume in service["volumes"]]
        assert all((DOCKER / source).is_file() for source in sources if source.startswith("."))
    variables = services["streamrank"]["environment"] | {"STREAMRANK_HTTP_TOKEN": ""}
    options = Settings.from_sources({}, read_image_variables() | variables).service
    listeners = services["kafka"]["environment"]["KAFKA_ADVERTISED_LISTENERS"]
    assert options.bootstrap_servers in listeners
    assert (options.log_format, options.http) == ("json", "0.0.0.0:9464")


def test_prometheus_uses_the_service_token():
    names = "compose.yaml", "prometheus.yml", "kubernetes-monitoring.yaml"
    compose, prometheus, monitor = (yaml.safe_load((DOCKER / name).read_text()) for name in names)
    (mount,) = compose["services"]["prometheus"]["configs"]
    token_file = prometheus["scrape_configs"][0]["authorization"]["credentials_file"]
    assert mount["target"] == f"/etc/prometheus/{token_file}"
    assert compose["configs"][mount["source"]]["content"].startswith("${STREAMRANK_HTTP_TOKEN")

    objects = read_manifests("kubernetes.yaml")
    assert monitor["spec"]["selector"]["matchLabels"] == objects["Service"]["metadata"]["labels"]
    credentials = monitor["spec"]["endpoints"][0]["authorization"]["credentials"]
    volumes = objects["StatefulSet"]["spec"]["template"]["spec"]["volumes"]
    assert [v["secret"]["secretName"] for v in volumes if "secret" in v] == [credentials["name"]]
    assert f'/{credentials["key"]}"' in objects["ConfigMap"]["data"]["streamrank.toml"]


def test_the_statefulset_has_a_valid_config_and_mounts_its_paths(tmp_path):
    objects = read_manifests("kubernetes.yaml")
    (container,) = objects["StatefulSet"]["spec"]["template"]["spec"]["containers"]
    mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
    ((name, text),) = objects["ConfigMap"]["data"].items()
    config_path = f"{mounts['config']}/{name}"
    assert container["env"] == [{"name": "STREAMRANK_CONFIG", "value": config_path}]
    (tmp_path / name).write_text(text.replace(mounts["secrets"], str(tmp_path)))
    (tmp_path / "ca.crt").write_bytes(trustme.CA().cert_pem.bytes())
    for secret in ("sasl-password", "http-token"):
        (tmp_path / secret).write_text("0123456789abcdef\n")
    settings = Settings.from_sources({}, read_image_variables(), tmp_path / name)
    assert str(settings.service.state_dir) == mounts["state"]
    assert settings.web.read_token() == "0123456789abcdef"
    connection = Connection(settings.get_required("bootstrap_servers"), settings.service.kafka)
    assert str(connection.security) == "SASL_SSL, SCRAM-SHA-512"
