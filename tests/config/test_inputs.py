"""Tests the validation of [[inputs]] and of its shorthand."""

import pytest

from streamrank.common.errors import OptionError
from streamrank.config.settings import Settings

JOIN = (
    '[[inputs]]\ntopic = "views"\nkind = "impression"\n[[inputs]]\ntopic = "taps"\nkind = "click"\n'
)


@pytest.fixture
def load_settings(tmp_path):
    def load_text(text, **flags):
        (path := tmp_path / "config.toml").write_text(text)
        return Settings.from_sources(flags, {}, path)

    return load_text


def test_the_shorthand_equals_one_input(load_settings):
    table = load_settings('[[inputs]]\ntopic = "t"\ncolumns.winner = "a.b"\nwhere.x.y = [1, true]')
    flags = load_settings("", topic="t", columns={"winner": ["a.b"]}, where={"x.y": ["1", "true"]})
    assert table.inputs == flags.inputs and table.service.topic == "t"


def test_an_impression_input_implies_no_choice_on_every_board(load_settings):
    settings = load_settings(JOIN + "[boards.home]\nprior = 2")
    assert settings.input_topics == ("views", "taps") and settings.service.topic == "views"
    assert settings.model.no_choice and settings.boards["home"].no_choice


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("no_choice = false\n" + JOIN, "needs no_choice"),
        (
            JOIN + 'columns = {itme = "x"}',
            "input 2: columns: unknown role 'itme'; did you mean 'item'",
        ),
        (JOIN + 'columns = {item = "a[.b"}', "is not a path"),
        (JOIN + "where = {type = []}", "non-empty list"),
        (JOIN + 'format = "debezium"', 'needs kind "comparison"'),
        (JOIN + '[[inputs]]\ntopic = "taps"\nformat = "connect"', "same format"),
        (JOIN + '[[inputs]]\ntopic = "taps"\nkind = "click"', "would count twice"),
        (JOIN + "[[inputs]]", "has no topic"),
        ('topic = "other"\n' + JOIN, r"no \[\[inputs\]\] table reads it"),
        ("where = {a = 1}\n" + JOIN, "in each input's table"),
        ('[[inputs]]\ntopic = "taps"\nkind = "click"', "the join needs"),
        ('[inputs]\ntopic = "t"', "its own table"),
        ('start_at = "yesterday"', "not a time"),
    ],
)
def test_an_invalid_input_is_an_error_that_names_the_cause(load_settings, text, message):
    with pytest.raises(OptionError, match=message):
        load_settings(text)


@pytest.mark.parametrize(
    "value", ['"2023-11-14T22:13:20Z"', "2023-11-14T23:13:20+01:00", "1700000000000"]
)
def test_start_at_is_iso_8601_or_an_epoch_number(load_settings, value):
    assert load_settings(f"start_at = {value}").service.start_at == 1.7e9
