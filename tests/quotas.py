"""Sets and clears the quotas of one Kafka client id."""

import time
from contextlib import closing, contextmanager

from kafka import KafkaAdminClient
from kafka.protocol.admin import AlterClientQuotasRequest, DescribeClientQuotasRequest

QUOTA_NAMES = ("producer_byte_rate", "consumer_byte_rate", "request_percentage")


def set_quotas(broker, client_id, **quotas):
    """Replace the quotas of `client_id` with `quotas`, and wait until a broker reports them."""
    operations = [(name, float(quotas.get(name, 0)), name not in quotas) for name in QUOTA_NAMES]
    alter = AlterClientQuotasRequest(
        entries=[([("client-id", client_id)], operations)], validate_only=False
    )
    describe = DescribeClientQuotasRequest(components=[("client-id", 0, client_id)], strict=True)
    with closing(KafkaAdminClient(bootstrap_servers=broker)) as admin:
        (result,) = admin._manager.run(admin._manager.send, alter).entries
        assert not result.error_code, result.error_message
        deadline = time.monotonic() + 30
        while True:
            entries = admin._manager.run(admin._manager.send, describe).entries
            if {quota.key: quota.value for entry in entries for quota in entry.values} == quotas:
                return
            assert time.monotonic() < deadline, f"expected quotas {quotas}, got {entries}"
            time.sleep(0.05)


@contextmanager
def apply_quotas(broker, client_id, **quotas):
    """Apply `quotas` within the block. Yields the client settings that select them."""
    set_quotas(broker, client_id, **quotas)
    try:
        yield {"client.id": client_id}
    finally:
        set_quotas(broker, client_id)
