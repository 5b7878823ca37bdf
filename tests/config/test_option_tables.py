"""Compares the option tables in docs/ with the declared options and their defaults."""

import re
from pathlib import Path

import pytest
from pydantic import ByteSize, TypeAdapter

from streamrank.config.settings import FIELDS, Settings
from streamrank.service.kafka_stream import get_group_name, get_topic_names

DOCS = Path(__file__).parents[2] / "docs"
TABLE = re.compile(r"^\| (?:Key|Option) \| Default \|.*\n((?:\|.*\n)+)", re.MULTILINE)
ROW = re.compile(r"^\| `(?:--)?([\w-]+)` \| (.*?) \|", re.MULTILINE)
ROWS = [
    (page.name, name.replace("-", "_"), default.strip("`"))
    for page in sorted(DOCS.glob("*.md"))
    for name, default in ROW.findall("".join(TABLE.findall(page.read_text())))
]


def test_configuration_page_lists_every_option_once():
    assert sorted(key for page, key, _ in ROWS if page == "configuration.md") == sorted(FIELDS)


@pytest.mark.parametrize(("page", "key", "text"), ROWS)
def test_documented_default_equals_the_declared_default(page, key, text):
    field, settings = FIELDS[key], Settings.from_sources({"topic": "TOPIC"}, {})
    topics = {f"{stream}_topic": name for stream, name in get_topic_names(settings).items()}
    if key in (derived := topics | {"group": get_group_name(settings)}):
        assert text.replace("SNAPSHOTS_TOPIC", topics["snapshots_topic"]) == derived[key]
    elif key in ("instance", "max_memory"):  # these depend on the machine
        assert field.default is None and re.search("host name|3/4", text)
    elif text in ("none", "empty"):
        assert field.default in {"none": [None, ()], "empty": [{}]}[text]
    else:
        value_type = ByteSize if text.endswith("iB") else field.rebuild_annotation()
        assert TypeAdapter(value_type).validate_python(text.replace(",", "")) == field.default
