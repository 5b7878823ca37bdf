"""Fixtures for tests against real Apache Kafka."""

import uuid

import pytest

from tests.broker import KafkaUnavailableError, provide_broker


@pytest.fixture(scope="session")
def broker():
    """The address of a broker that all tests share, so none may stop it."""
    try:
        with provide_broker() as address:
            yield address
    except KafkaUnavailableError as reason:
        pytest.skip(str(reason))


@pytest.fixture
def topic():
    """An unused topic name. The broker does not create topics automatically."""
    return f"test-{uuid.uuid4().hex[:12]}"
