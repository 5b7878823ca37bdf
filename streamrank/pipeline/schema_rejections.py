"""Makes a replay reject the same records for their schema as the first read did.

The registry's responses change over time, so they cannot be derived from the input.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from streamrank.common.errors import RegistryUnavailableError
from streamrank.formats.records import Records
from streamrank.pipeline.decode import DecodedBatch

SCHEMA_REASON = "schema"


def annotate_rejections(ingested: Sequence[Records], source: DecodedBatch) -> list[Records]:
    """Set `rejected_offsets` on `ingested`, which is a prefix of `source.batch`.

    Raises RegistryUnavailableError if a replay rejects a record that the first read did not.
    """
    messages = dict(_find_rejections(source))
    if not messages:
        return list(ingested)
    annotated, start = [], 0
    for records in ingested:
        stop = start + len(records.values)
        indices = [index for index in range(start, stop) if index in messages]
        offsets = tuple(int(records.offsets[index - start]) for index in indices)
        if offsets and records.rejected_offsets is not None:
            raise RegistryUnavailableError(
                f"the leader decoded offset {offsets[0]} of {records.topic}, partition "
                f"{records.partition}, but now {messages[indices[0]]}: restore the schema and "
                "restart, or raise --generation"
            )
        annotated.append(replace(records, rejected_offsets=offsets) if offsets else records)
        start = stop
    return annotated


def _find_rejections(source: DecodedBatch) -> Iterator[tuple[int, str]]:
    for rejection in source.decoded.events.rejections:
        if rejection.reason == SCHEMA_REASON:
            yield source.decoded.find_source_record(rejection)[0], rejection.message
