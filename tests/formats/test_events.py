import numpy as np
import orjson

from streamrank.formats.json_events import decode_records

VALID = b'{"winner":"a","loser":"b"}'


def decode_and_list_errors(values):
    valid_count, errors = 0, []
    for decoded in decode_records(values, np.full(len(values), 1e9), has_timestamps=True):
        valid_count += len(decoded.events) - len(decoded.events.rejections)
        errors += [(*decoded.find_source_record(r), r.reason) for r in decoded.events.rejections]
    return valid_count, errors


def test_two_malformed_halves_are_not_one_event():
    halves = [b'{"winner":"a"', b'"loser":"b"}']
    assert decode_and_list_errors(halves) == (0, [(0, halves[0], "json"), (1, halves[1], "json")])


def test_only_the_invalid_events_of_an_array_are_rejected():
    array = b"[" + VALID + b', {"winner": "a"}, 5, [' + VALID + b"]]"
    valid_count, errors = decode_and_list_errors(
        [b"[]", b"\xff", array, b"[]", b"", VALID, b"null"]
    )
    assert valid_count == 2
    assert errors == [
        (1, b"\xff", "json"),
        (2, b'{"winner":"a"}', "shape"),
        (2, b"5", "shape"),
        (2, b"[" + VALID + b"]", "shape"),
        (4, b"", "json"),
        (6, b"null", "shape"),
    ]


def test_records_keep_their_index_across_chunks():
    values = [VALID] * 10_000
    values[9_000] = b"{"
    assert decode_and_list_errors(values) == (9_999, [(9_000, b"{", "json")])


def test_deep_nesting_is_rejected():
    # A parsed array's dead letter is its element; an unparsable record's is the whole record.
    for depth, expected_depth in ((300, 299), (100_000, 100_000)):
        value, expected = (b"[" * n + b"]" * n for n in (depth, expected_depth))
        assert [error[:2] for error in decode_and_list_errors([value])[1]] == [(0, expected)]


def test_each_event_of_an_array_gets_the_record_timestamp():
    values = [orjson.dumps([orjson.loads(VALID)] * 2), VALID]
    (decoded,) = decode_records(values, np.array([5.0, 6.0]), has_timestamps=True)
    assert decoded.events.times.tolist() == [5, 5, 6]
