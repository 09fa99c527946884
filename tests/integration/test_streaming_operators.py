"""Streaming operators, wired together in real flows."""

import json
from collections import Counter

import pytest

from slotyard import FixedDelay, Flow, JobFailed
from tests.files import saved

pytestmark = pytest.mark.slow


@pytest.fixture
def streaming(tmp_path):
    def make(**settings):
        settings = {"parallelism": 2, "restart": FixedDelay(0)} | settings
        return Flow("operators", mode="streaming", checkpoint_dir=tmp_path / "checkpoints", **settings)

    return make


@pytest.fixture
def client(shared):
    with shared.client() as client:
        yield client


def tagged(**streams):
    first, *others = [stream.map(lambda record, tag=tag: (tag, record)) for tag, stream in streams.items()]
    return first.union(*others)


def collect(client, **streams):
    found = {tag: [] for tag in streams}
    for tag, record in tagged(**streams).collect(client):
        found[tag].append(record)
    return found


@pytest.mark.parametrize("chaining", [True, False])
def test_operators_agree_with_plain_python(streaming, client, chaining):
    def first_seen(number, context):
        if context.state is None:
            context.state = True
            context.set_timer(1000)

    flow = streaming(chaining=chaining)
    numbers = flow.from_iterable(range(300), event_time=float)
    keyed = numbers.key_by(lambda number: number % 3)
    tens = keyed.window(10).count()
    names = flow.from_iterable([(0, "zero"), (7, "seven")]).key_by(lambda pair: pair[0])
    found = collect(
        client,
        counts=keyed.count(),
        sums=keyed.sum(),
        hundreds=tens.key_by(lambda _: None).window(100).sum(lambda result: result[3]),
        sessions=numbers.filter(lambda n: n % 100 < 2).key_by(lambda _: 0).window(gap=5).reduce(max),
        now=keyed.window("1d", time="processing").count(),
        timers=keyed.process(first_seen, lambda context: [(context.key, context.time)]),
        joined=keyed.join(names),
        doubled=numbers.rebalance()
        .map_batches(lambda some: [2 * n for n in some])
        .flat_map(lambda n: [n, n]),
        everywhere=numbers.filter(lambda n: n == 7).broadcast(parallelism=2).map(str),
    )
    assert sorted(found["counts"]) == [(key, count) for key in range(3) for count in range(1, 101)]
    assert dict(sorted(found["sums"])) == {key: sum(range(key, 300, 3)) for key in range(3)}
    assert sorted(found["hundreds"]) == [(None, start, start + 100, 100) for start in (0, 100, 200)]
    assert sorted(found["sessions"]) == [(0, start, start + 6, start + 1) for start in (0, 100, 200)]
    assert sum(count for *_, count in found["now"]) == 300
    assert sorted(found["timers"]) == [(key, 1000) for key in range(3)]
    assert sorted(found["joined"]) == [(0, (number, (0, "zero"))) for number in range(0, 300, 3)]
    assert Counter(found["doubled"]) == dict.fromkeys(range(0, 600, 2), 2)
    assert found["everywhere"] == ["7", "7"]


def test_bad_and_late_records_go_to_their_streams(streaming, client, tmp_path, capsys):
    rows = [{"t": 100, "k": "a", "n": "1"}, {"k": "a"}, {"t": 100, "n": "x"}, {"t": 100, "n": "2"}]
    # Enough lie between for the watermark to have moved, however the source cuts its batches.
    rows += [{"t": 100, "k": "a", "n": "0"}] * 20_000 + [{"t": 1, "k": "a", "n": "5"}]
    path = saved(tmp_path / "in.jsonl", "".join(json.dumps(row) + "\n" for row in rows) + "{\n")
    source = streaming(parallelism=1).read_jsonl(path, event_time=lambda row: row["t"])
    parsed = source.map(lambda row: row | {"n": int(row["n"])}, name="parse")
    keyed = parsed.key_by(lambda row: row["k"])
    totals = keyed.window(10).sum(lambda row: row["n"])
    bad = source.bad_records().union(parsed.bad_records(), keyed.bad_records())

    found = collect(client, totals=totals, late=totals.late_records(), bad=bad)

    assert "finished, but" not in capsys.readouterr().err
    assert (found["totals"], found["late"]) == ([("a", 100, 110, 1)], [{"t": 1, "k": "a", "n": 5}])
    assert {each["operator"]: each["position"] for each in found["bad"]} == {
        "event_time": f"{path}:2",
        "parse": f"{path}:3",
        "key_by": f"{path}:4",
        "read_jsonl": f"{path}:20006",
    }


def test_a_bad_record_fails_the_job_at_its_line_or_is_skipped(streaming, client, tmp_path, capsys):
    path = saved(tmp_path / "in.txt", "1\n" * 50 + "oops\n2\n")
    with pytest.raises(JobFailed, match=r"failed on the record 'oops' from \S*in\.txt:51: ValueError"):
        streaming().read_text(path).filter(bool).map(int).collect(client)
    assert sum(streaming(on_error="skip").read_text(path).map(int).collect(client)) == 52
    assert "finished, but dropped 1 bad record;" in capsys.readouterr().err


def test_a_run_warns_of_the_late_records_that_it_dropped(streaming, client, tmp_path, capsys):
    path = saved(tmp_path / "in.txt", "100\n" * 20_000 + "1\n2\n")
    flow = streaming(parallelism=1)
    flow.read_text(path, event_time=float).key_by(len).window(10).count().write_text(tmp_path / "out")

    flow.run(client)

    assert "finished, but dropped 2 late records;" in capsys.readouterr().err
