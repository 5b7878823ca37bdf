"""The decoder for JSON Schema. The payload is plain JSON, which its producer has validated."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from streamrank.common.paths import FieldPath
from streamrank.formats.record_parser import EMPTY_VALUE, ParsedRows, RecordError, RecordParser
from streamrank.formats.registry.batching import remove_frames


@dataclass(frozen=True)
class JsonSchemaDecoder:
    parser: RecordParser

    def decode_payloads(
        self, values: Sequence[bytes], start: int, paths: Sequence[FieldPath]
    ) -> ParsedRows:
        payloads, errors = remove_frames(values, start), {}
        if max(map(len, payloads)) > self.parser.max_safe_bytes:
            for index, violation in enumerate(map(self.parser.find_limit_violation, payloads)):
                if violation:
                    payloads[index], errors[index] = EMPTY_VALUE, RecordError("limit", violation)
        rows = self.parser.parse_values(payloads, paths)
        return replace(rows, errors={**rows.errors, **errors})
