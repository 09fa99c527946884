"""Parquet files, read by row groups. Only here is pyarrow needed, and it is imported at the last moment."""

import dataclasses
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING, BinaryIO, Final

from slotyard import limits
from slotyard.errors import InvalidRequest
from slotyard.runner.connectors.listing import File, PathName, Paths, printable, this_node
from slotyard.runner.connectors.rows import Table, checked_names
from slotyard.runner.connectors.splits import FileSource, Piece
from slotyard.runner.connectors.staging import Encoder, FileSink, Unwritable
from slotyard.runner.program import OperatorFailed

if TYPE_CHECKING:
    import pyarrow
    import pyarrow.parquet

BATCH_ROWS: Final = 1024
ROW_GROUP_BYTES: Final = 16 * limits.MIB
_INSTALL: Final = "install it with: pip install 'slotyard[parquet]'"


class ParquetSource(FileSource):
    """Yields a dict for each row."""

    def __init__(self, paths: Paths, *, columns: Sequence[str] | None = None) -> None:
        super().__init__(paths)
        self._columns = checked_names("columns", columns)
        _require_on_client()

    def _boundaries(self, stream: BinaryIO, file: File, wanted: Sequence[int]) -> Iterator[int]:
        with _reading(stream, file) as parquet:
            starts = _group_starts(parquet, file)
        for offset in wanted if starts else ():
            after = bisect_left(starts, offset)
            distances = [(abs(start - offset), start) for start in starts[max(after - 1, 0) : after + 1]]
            yield min(distances)[1]

    def _lines_between(self, stream: BinaryIO, file: File, start: int, stop: int) -> int:
        with _reading(stream, file) as parquet:
            groups = [index for index, at in enumerate(_group_starts(parquet, file)) if start <= at < stop]
            return sum(int(parquet.metadata.row_group(index).num_rows) for index in groups)

    def _records(self, stream: BinaryIO, piece: Piece) -> Iterator[list[object]]:
        with _reading(stream, piece.file) as parquet:
            if not parquet.metadata.num_rows:
                return
            present = parquet.schema_arrow.names
            if unknown := [name for name in self._columns or () if name not in present]:
                raise OperatorFailed(
                    f"{printable(piece.file.name)} has no column {unknown[0]!r}\n"
                    f"its columns are {present!r:.500}"
                )
            for index, start in enumerate(_group_starts(parquet, piece.file)):
                if piece.start <= start < piece.stop:
                    group = parquet.metadata.row_group(index)
                    fitting = group.num_rows * limits.BATCH_BYTES // max(group.total_byte_size, 1)
                    rows = min(max(fitting, 1), BATCH_ROWS)
                    for batch in parquet.iter_batches(rows, [index], self._columns, use_threads=False):
                        yield batch.to_pylist()


def _group_starts(parquet: "pyarrow.parquet.ParquetFile", file: File) -> list[int]:
    """Spreads the row groups over the file's bytes by their rows, since writers' offsets are unreliable."""
    starts, rows, total = [], 0, parquet.metadata.num_rows
    for index in range(parquet.num_row_groups if total else 0):
        starts.append(rows * file.size // total)
        rows += parquet.metadata.row_group(index).num_rows
    return starts


@contextmanager
def _reading(stream: BinaryIO, file: File) -> Iterator["pyarrow.parquet.ParquetFile"]:
    _require_on_node()
    import pyarrow
    import pyarrow.parquet

    try:
        yield pyarrow.parquet.ParquetFile(stream, buffer_size=limits.MIB, pre_buffer=False)
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise OperatorFailed(
            f"cannot read {printable(file.name)} as Parquet: {str(error).strip()}\n"
            'copy it again if it is cut short, or leave other files out with a pattern such as "*.parquet"'
        ) from None


class ParquetSink(FileSink):
    """Without a `schema`, each part takes its types from its first row group."""

    suffix = ".parquet"

    def __init__(
        self,
        directory: PathName,
        *,
        columns: Sequence[str] | None = None,
        schema: "pyarrow.Schema | None" = None,
        overwrite: bool = False,
    ) -> None:
        super().__init__(directory, overwrite=overwrite)
        _require_on_client()
        if schema is not None:
            import pyarrow

            if not isinstance(schema, pyarrow.Schema):
                raise InvalidRequest('schema= must be like pyarrow.schema([("count", pyarrow.int64())])')
            if columns is not None:
                raise InvalidRequest("pass columns= or schema=, not both: a schema names the columns")
        self._columns = checked_names("columns", columns if schema is None else schema.names)
        self._schema = schema

    def _encoder(self, stream: BinaryIO) -> Encoder:
        _require_on_node()
        return _ParquetEncoder(stream, Table(self._columns), self._schema)


class _ParquetEncoder(Encoder):
    def __init__(self, stream: BinaryIO, table: Table, schema: "pyarrow.Schema | None") -> None:
        super().__init__(stream)
        self._table = table
        self._schema = schema
        self._held: list[pyarrow.Table] = []
        self._held_bytes = 0
        self._writer: pyarrow.parquet.ParquetWriter | None = None

    def write(self, records: list[object]) -> None:
        self._hold(list(zip(*self._table.rows(records), strict=True)))
        if self._held_bytes >= ROW_GROUP_BYTES:
            self._write_group()

    def finish(self) -> Sequence[str]:
        if not self._held and self._writer is None:
            self._hold([() for _ in self._table.columns])
        if self._held:
            self._write_group()
        assert self._writer is not None
        self._writer.close()
        return sorted(self._table.columns)

    def _hold(self, columns: Sequence[Sequence[object]]) -> None:
        import pyarrow

        arrays = {}
        for name, values in zip(self._table.columns, columns, strict=True):
            with _typing(f"column {name!r}"):
                arrays[name] = _array(values, None if self._schema is None else self._schema.field(name).type)
        self._held.append(pyarrow.table(arrays))
        # Each small table costs more than its values.
        self._held_bytes += self._held[-1].nbytes + limits.KIB * len(arrays)

    def _write_group(self) -> None:
        import pyarrow
        import pyarrow.parquet

        with _typing("a column"):
            group = pyarrow.concat_tables(self._held, promote_options="permissive")
            if self._writer is None:
                schema = group.schema if self._schema is None else self._schema
                self._writer = pyarrow.parquet.ParquetWriter(self._stream, schema)
            settled = self._writer.schema
            if self._schema is None:
                wider = pyarrow.unify_schemas([settled, group.schema], promote_options="permissive")
                for was, now in zip(settled, wider, strict=True):
                    if was.type != now.type:
                        raise TypeError(f"{was.name!r} began as {was.type}, and now holds {now.type}")
            self._writer.write_table(group.cast(settled))
        self._held, self._held_bytes = [], 0


def _array(values: Sequence[object], kind: "pyarrow.DataType | None") -> "pyarrow.Array":
    import pyarrow

    # Told to make integers, `array` drops a float's fraction in silence. A cast refuses to.
    if kind is not None and pyarrow.types.is_integer(kind) and float in map(type, values):
        return pyarrow.array(values).cast(kind)
    try:
        return pyarrow.array(values, kind)
    except (pyarrow.ArrowInvalid, pyarrow.ArrowTypeError):
        return pyarrow.array(list(map(_without_dataclasses, values)), kind)


def _without_dataclasses(value: object) -> object:
    """Arrow makes structs of dicts, and knows no dataclass."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: _without_dataclasses(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        items = map(_without_dataclasses, value)
        return list(items) if isinstance(value, list) else tuple(items)
    return value


@contextmanager
def _typing(subject: str) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise Unwritable(
            f"the values of {subject} do not fit one Parquet type: {error!s:.300}\n"
            "convert them first, or state the types with schema="
        ) from None


def _require_on_client() -> None:
    if find_spec("pyarrow") is None:
        raise InvalidRequest(f"Parquet needs pyarrow: {_INSTALL}")


def _require_on_node() -> None:
    if find_spec("pyarrow") is None:
        raise OperatorFailed(f"Parquet needs pyarrow, which {this_node()} lacks\n{_INSTALL}")
