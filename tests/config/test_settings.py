import re
from pathlib import Path

import pytest

from streamrank.common.errors import OptionError
from streamrank.config.settings import FIELDS, GROUPS, Settings

ROOT = Path(__file__).parents[2]


@pytest.fixture
def load_settings(tmp_path):
    def load_from_toml(toml="", variables=None, **flags):
        path = tmp_path / "streamrank.toml"
        path.write_bytes(toml if isinstance(toml, bytes) else toml.encode())
        return Settings.from_sources(flags, variables or {}, path)

    return load_from_toml


def test_no_two_groups_declare_the_same_key():
    assert len(FIELDS) == sum(len(group.model_fields) for group in GROUPS.values())


def test_flags_override_variables_which_override_the_file(load_settings):
    variables = {"STREAMRANK_TOP_K": "2", "STREAMRANK_DEDUPE_WINDOW": "2", "STREAMRANK_PRIOR": ""}
    toml = "prior = 1.5\ntop_k = 1\ndedupe_window = 1"
    settings = load_settings(toml, variables, dedupe_window="3")
    assert (settings.model.prior, settings.task.top_k, settings.store.dedupe_window) == (1.5, 2, 3)


def test_kafka_settings_merge_by_key_in_any_spelling(load_settings):
    toml = '[kafka]\nclient.id = "file"\n"linger.ms" = 1\nsasl.username = "file"'
    variables = {"STREAMRANK_KAFKA_LINGER_MS": "2", "STREAMRANK_KAFKA_SASL_USERNAME": "variable"}
    settings = load_settings(toml, variables, kafka={"sasl.username": "flag"})
    expected = {"client_id": "file", "linger_ms": "2", "sasl_username": "flag"}
    assert settings.service.kafka == expected


def test_input_flag_overrides_a_configured_topic(load_settings):
    service = load_settings("topic = 'votes'", input="events.jsonl").service
    assert (service.topic, service.input) == (None, "events.jsonl")


def test_board_inherits_options_that_it_does_not_override(load_settings):
    toml = 'half_life = "2d"\n[boards.a]\nprior = 3\n[boards."b.c"]\nhalf_life = "none"'
    boards = load_settings(toml, prior="2").boards
    assert (boards["a"].prior, boards["a"].half_life) == (3, 172_800)
    assert (boards["b.c"].prior, boards["b.c"].half_life) == (2, None)


@pytest.mark.parametrize(
    ("toml", "expected"),
    [
        ("priour = 1", "did you mean 'prior'"),
        ('half-life = "1d"', "did you mean 'half_life'"),
        ("[boards.a]\nestimater = 'asr'", "board 'a'.*did you mean 'estimator'"),
        ("[boards.a]\ntop_k = 5", "cannot differ by board"),
        ("[board.a]\nprior = 2", "did you mean 'boards'"),
        ("[boards]\nprior = 2", r"\[boards.NAME\]"),
        ("[model]\nprior = 2", "top of the file"),
        ("kafka = 3", "must be a table"),
        ("prior = -1\ntop_k = 'many'", "(?s)prior: .*top_k: "),
        ("set_prior = 1\n[boards.a]\nhalf_life = '1d'", "board 'a': set_prior cannot"),
        ("prior = 1\ntopic = votes", "not valid TOML.*line 2"),
        (b"topic = '\xe9'", "not UTF-8"),
    ],
)
def test_invalid_file_is_rejected_with_the_cause(load_settings, toml, expected):
    with pytest.raises(OptionError, match=expected):
        load_settings(toml)


def test_misspelled_variable_is_rejected_with_a_suggestion(load_settings):
    with pytest.raises(OptionError, match="did you mean STREAMRANK_HALF_LIFE"):
        load_settings("", {"STREAMRANK_HALFLIFE": "1d"})


def test_kubernetes_and_test_variables_are_ignored(load_settings):
    suffixes = ["PORT", "PORT_9464_TCP", "PORT_9464_TCP_ADDR", "SERVICE_HOST", "SERVICE_PORT_HTTP"]
    variables = {
        f"{service}_{suffix}": "tcp://10.0.0.1:9464"
        for service in ("STREAMRANK", "STREAMRANK_KAFKA", "STREAMRANK_HTTP")
        for suffix in suffixes
    }
    assert load_settings("", variables | {"STREAMRANK_DATA": "/data"}) == Settings()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_file_with_a_bom_and_crlf_gives_the_same_settings(load_settings, encoding):
    toml = 'topic = "votes"\n\n[boards."é"]\nprior = 2\n'
    assert load_settings(toml.replace("\n", "\r\n").encode(encoding)) == load_settings(toml)


@pytest.mark.parametrize("toml", ["prior = 0", "[boards.a]\nprior = 0"])
def test_only_the_service_rejects_a_zero_prior(load_settings, toml):
    settings = load_settings(toml)
    with pytest.raises(OptionError, match="prior=0"):
        settings.validate_for_service()


@pytest.mark.parametrize(
    "toml",
    [
        "sasl_password = 'hunter2'",
        "kafka = 'sasl.password=hunter2'",
        "[kafka]\nsasl.password = ['hunter2']",
        "[kafka]\nsasl.password = hunter2",
        "[kafak]\nsasl.password = 'hunter2'",
    ],
)
def test_errors_omit_secrets(load_settings, toml):
    with pytest.raises(OptionError) as caught:
        load_settings(toml)
    assert "hunter2" not in str(caught.value)


def test_settings_repr_omits_secrets(load_settings):
    assert "hunter2" not in repr(load_settings(kafka={"sasl.password": "hunter2"}))


def test_commented_keys_in_the_example_file_equal_the_defaults(load_settings):
    example = (ROOT / "configs/streamrank.toml").read_text()
    uncommented, count = re.subn(r"(?m)^# (\w+ = )", r"\1", example)
    assert count > 5
    assert load_settings(uncommented) == load_settings(example)
