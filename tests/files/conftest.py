import pytest

from tests.files.helpers import read_records


@pytest.fixture
def write_file(tmp_path):
    def write_file(content, name="results.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file


@pytest.fixture
def read_events(write_file):
    """A function that returns the events that `send` would produce from a file's content."""

    return lambda *file, **options: read_records(write_file(*file), **options)[0]
