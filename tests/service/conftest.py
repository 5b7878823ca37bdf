from contextlib import ExitStack

import pytest

from streamrank.kafka.client import Connection, create_topics


@pytest.fixture
def leader_stack():
    """Holds a service that a test stops before another one, and stops it after a failure too."""
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def single_partition_topic(broker, topic):
    create_topics(Connection(broker), {topic: {}}, partitions=1)
