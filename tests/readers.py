"""Drives a streaming source's readers as subtasks would."""

import time


def drain(reader):
    """All the records that it has for now."""
    records = []
    while polled := reader.poll(100):
        records += polled.records
    return records


def read_with_restarts(source, rng, polls=25):
    """Each position and record that counts, through checkpoints, crashes and changes of parallelism."""
    kept, state = [], []
    while True:
        width, read = rng.randint(1, 4), []
        readers = [source.open_reader(index, width, state, None) for index in range(width)]
        for _ in range(rng.randrange(polls)):
            most = rng.randint(1, 6)
            if not (polled := rng.choice(readers).poll(most)):
                time.sleep(0)  # A reader may have a thread that wants to run.
            elif polled.unreadable:
                read.append((polled.locate(0), ("unreadable", polled.unreadable.raw)))
            else:
                assert len(polled.records) <= most
                read += [(polled.locate(at), record) for at, record in enumerate(polled.records)]
        is_kept = rng.random() < 0.8
        if is_kept:
            kept += read
            state = rng.sample([reader.snapshot(1) for reader in readers], width)
        has_ended = all(reader.ended for reader in readers)
        for reader in readers:
            reader.close()
        if is_kept and has_ended:
            return kept
