"""A stream of rows as a Dataset, in bounded memory and with no cache that could go stale."""

import hashlib
import mmap
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import pyarrow as pa
from datasets import Dataset

from hrope_hf.core.types import Record

_Row = TypeVar("_Row")

_BATCH_SIZE = 1 << 18  # characters or tokens
_BATCH_ROWS = 1000
_IN_MEMORY_BYTES = 8 << 20


def batches(rows: Iterable[_Row], size_of: Callable[[_Row], int]) -> Iterator[list[_Row]]:
    """Group rows so that a group's size is bounded however long the rows are."""
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        size += size_of(row)
        if size >= _BATCH_SIZE or len(batch) >= _BATCH_ROWS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def mapped_dataset(rows: Iterable[Record], schema: pa.Schema, long_column: str) -> Dataset:
    """Write the rows to a nameless temporary file and map it, so that even a killed run leaves nothing.

    A column that no row fills is left out.
    """
    digest = hashlib.sha256()
    with tempfile.TemporaryFile() as file:
        with pa.ipc.new_stream(file, schema) as writer:
            for batch in batches(rows, lambda row: len(row[long_column])):
                record_batch = pa.RecordBatch.from_pylist(batch, schema)
                writer.write_batch(record_batch)
                digest.update(record_batch.serialize())
        small = file.tell() <= _IN_MEMORY_BYTES
        file.seek(0)
        data = file.read() if small else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    table = pa.ipc.open_stream(pa.py_buffer(data)).read_all()
    table = table.drop_columns([name for name in schema.names if 0 < table[name].null_count == len(table)])
    # Without a fingerprint, Dataset would serialise the whole table to make one.
    return Dataset(table, fingerprint=digest.hexdigest()[:16])
