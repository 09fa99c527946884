from slotyard import limits
from slotyard.calls.blobs import Blob
from slotyard.calls.future import CallFuture
from slotyard.calls.packing import Callee
from slotyard.calls.table import CallTable


def largest_blob(name):
    blob = Blob(name, b"")
    blob.size = limits.VALUE_BYTES
    return blob


def table_of(blobs):
    table = CallTable()
    for blob in blobs:
        table.add(CallFuture(print, Callee(b"f", b"f", (blob,)), b""))
    return table


def sendable(table):
    return [future.number for batch in iter(table.take_batch, []) for future in batch]


def test_calls_wait_in_the_client_while_their_blobs_would_pass_the_window():
    table = table_of(largest_blob(str(number)) for number in range(10))
    assert sendable(table) == [0, 1, 2]
    table.pop([1])
    assert sendable(table) == [3]


def test_a_shared_blob_counts_once():
    assert sendable(table_of([largest_blob("shared")] * 100)) == list(range(100))
