"""Opens files as tables or as streams of records, according to their format."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

from streamrank.common.errors import OptionError
from streamrank.config.read_options import FileOptions, ReadRequirements
from streamrank.files import jsonl, signatures
from streamrank.files.delimited import CsvTable
from streamrank.files.lines import open_file
from streamrank.files.multifile import MultiFileTable, parse_partitions
from streamrank.files.record_blocks import Block
from streamrank.files.records import RecordStream
from streamrank.formats.tables.batch import ReadProgress
from streamrank.formats.tables.rows import SourceTable

OpenSource = SourceTable | RecordStream


@dataclass(frozen=True)
class SourceOpener:
    """Opens files with the same options, and reports the fraction read to `progress`."""

    options: FileOptions
    requirements: ReadRequirements
    progress: ReadProgress

    def open_paths(self, paths: Sequence[str], stack: ExitStack) -> Iterator[OpenSource]:
        """Open consecutive files with the same headings as one table, so events may span them."""
        partitions, file_opener = parse_partitions(paths), replace(self, progress=ReadProgress())

        @contextmanager
        def open_index(start: int, offset: int = 0) -> Iterator[OpenSource]:
            index = start + offset
            self.progress.set_fraction(index / len(paths))
            with ExitStack() as file_stack:
                stack.callback(file_stack.close)  # in case the reader is abandoned midway
                yield file_stack.enter_context(
                    file_opener.open_path(paths[index], partitions[index])
                )

        def get_schema(index: int) -> object:
            with open_index(index) as source:
                if not isinstance(source, SourceTable):
                    return index
                tables[index] = source
                return {*source.header, *partitions[index]}, source.is_text, source.decimal_point

        tables: dict[int, SourceTable] = {}
        for _, group in groupby(range(len(paths)), get_schema):
            if (indices := list(group))[0] in tables:
                files = [(tables.pop(index), partitions[index]) for index in indices]
                yield MultiFileTable(files, partial(open_index, indices[0]))
            else:
                with open_index(indices[0]) as stream:
                    yield stream

    @contextmanager
    def open_path(self, path: str, keys: Iterable[str] = ()) -> Iterator[OpenSource]:
        """Open `path` in its detected format. `keys` are the names of its partition columns."""
        options, progress = self.options, self.progress

        def reread_blocks() -> Iterator[Block]:
            with open_file(path, options.encoding) as reopened:
                progress.get_fraction = reopened.get_fraction_read
                yield from jsonl.read_blocks(reopened)

        with ExitStack() as stack:
            opened = stack.enter_context(open_file(path, options.encoding))
            progress.get_fraction = opened.get_fraction_read
            kind = signatures.detect_format(opened.name, opened.head, opened.encoding)
            if kind == signatures.WORKBOOK:
                from streamrank.files.workbook import open_sheet

                yield open_sheet(opened, options, stack, progress)
            elif options.sheet is not None:
                raise OptionError(f"--sheet needs a workbook, but {opened.name} is {kind}")
            elif kind == signatures.PARQUET:
                from streamrank.files.parquet import ParquetTable

                yield ParquetTable(opened, stack, progress)
            elif kind == signatures.PREFLIB:
                from streamrank.files.preflib import PrefLibTable

                yield PrefLibTable(opened)
            elif kind == signatures.JSON:
                blocks = jsonl.read_blocks(opened)
                stream = RecordStream(opened.name, blocks, options, self.requirements)
                yield stream.detect_table(reread_blocks if opened.size else None, stack, keys)
            else:
                yield CsvTable(opened, options, stack, progress)
