import pytest

from streamrank.common.errors import OptionError
from streamrank.kafka.client import BrokerError, Connection, create_topics, send_values
from streamrank.kafka.settings import convert_settings
from tests.broker import find_free_ports
from tests.kafka import peer


def test_settings_accept_java_librdkafka_and_python_names():
    settings = {
        "linger.ms": "5",
        "ssl_check_hostname": "false",
        "sasl.password": 1234,
        "sasl.mechanisms": "scram-sha-256",
        "security.protocol": "sasl_ssl",
        "compression.codec": "none",
        "api_version": "3.9",
    }
    assert convert_settings(settings) == {
        "linger_ms": 5,
        "ssl_check_hostname": False,
        "sasl_plain_password": "1234",
        "sasl_mechanism": "SCRAM-SHA-256",
        "security_protocol": "SASL_SSL",
        "compression_type": None,
        "api_version": (3, 9),
    }


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("lingr.ms", "did you mean 'linger.ms'"),
        ("linger.ms", "valid integer"),
        ("isolation.level", "cannot be changed"),
        ("group.id", "use --group"),
        ("acks", "one of all"),
        ("ssl_context", "Python object"),
    ],
)
def test_invalid_setting_error_omits_its_value(key, expected):
    with pytest.raises(OptionError, match=expected) as caught:
        Connection("127.0.0.1:1", {key: "hunter2"})
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("servers", ["", "host:port", "host:99999", "a:1 b:2"])
def test_invalid_address_is_rejected(servers):
    with pytest.raises(OptionError, match="HOST:PORT"):
        Connection(servers)


@pytest.mark.parametrize(
    "create_client",
    [Connection.create_consumer, Connection.create_producer, Connection.create_admin],
)
def test_connection_error_names_the_address(create_client):
    address = f"127.0.0.1:{find_free_ports(1)[0]}"
    with pytest.raises(BrokerError, match=f"no Kafka broker answered at {address}"):
        create_client(Connection(address, {"bootstrap.timeout.ms": 200}))


def test_sent_values_arrive_in_order(broker, topic):
    values = [b"%d" % i for i in range(25_000)]
    connection = Connection(broker, {"linger.ms": "1", "fetch.min.bytes": "1"})
    assert send_values(connection, topic, iter(values)) == len(values)
    assert [message.value() for message in peer.consume_messages(broker, topic)] == values


def test_record_rejected_by_the_broker_raises_broker_error(broker, topic):
    connection = Connection(broker, {"compression.type": "none"})
    assert create_topics(connection, {topic: {"max.message.bytes": "1000"}}) == [topic]
    assert create_topics(connection, {topic: {}}) == []
    with pytest.raises(BrokerError, match=f"could not send to {topic}.*TooLarge"):
        send_values(connection, topic, [b"x" * 2000])
