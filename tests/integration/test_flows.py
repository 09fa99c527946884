"""Flows on a real cluster of two nodes."""

import asyncio
import csv
import json
import os
import subprocess
import sys
import sysconfig
import time
import weakref
from collections import Counter, defaultdict
from functools import cache
from pathlib import Path

import pytest

from slotyard import AsyncClient, FixedDelay, Flow, JobFailed
from tests.support import ROOT, lines_of, require, until

SOURCES = Path(sysconfig.get_path("stdlib"))
PODS = ROOT.parent / "shared" / "data" / "openb_pod_list_default.csv"
SETTINGS = [
    {},
    {"exchange": "pipelined"},
    {"strategy": "eager"},
    {"strategy": "lazy-from-sources"},
    {"strategy": "vertexwise"},
    {"scheduler": "legacy"},
    {"scheduler": "legacy", "strategy": "eager"},
    {"scheduler": "adaptive-batch", "parallelism": None, "bytes_per_task": "256Ki", "max_parallelism": 6},
    {"scheduler": "adaptive-batch", "strategy": "pipelined-region"},
]
each_way = pytest.mark.parametrize(
    "settings", SETTINGS, ids=["-".join(map(str, each.values())) or "default" for each in SETTINGS]
)


def spread(settings):
    """Each slot takes a whole node, so records cross between the two."""
    return Flow(**{"parallelism": 2, "cpus": 2} | settings)


def parts(directory):
    return [line for path in sorted(directory.glob("part-*")) for line in lines_of(path)]


@cache
def plain_word_count():
    return Counter(word for path in SOURCES.glob("*.py") for word in path.read_text("utf-8").split())


@pytest.mark.slow
@each_way
def test_word_count_equals_plain_python(shared, settings):
    counts = spread(settings).read_text(SOURCES / "*.py").flat_map(str.split).key_by(lambda w: w).count()
    client = shared.client()

    assert sorted(counts.collect(client)) == sorted(plain_word_count().items())

    assert {task.node for task in client.job(client.jobs()[-1].id).tasks()} == {"node1", "node2"}


@pytest.mark.slow
@each_way
def test_a_join_with_a_group_by_equals_plain_python(shared, settings):
    require(PODS.exists(), PODS)
    with PODS.open(newline="") as file:
        rows = list(csv.DictReader(file))
    totals, shares = Counter(), defaultdict(int)
    for row in rows:
        totals[row["qos"]] += int(row["cpu_milli"])
    for row in rows:
        shares[row["pod_phase"], row["num_gpu"]] += 10**9 * int(row["cpu_milli"]) // totals[row["qos"]]

    pods = spread(settings).read_csv(PODS, converters={"cpu_milli": int}).key_by(lambda pod: pod["qos"])
    joined = pods.join(pods.sum(lambda pod: pod["cpu_milli"]).key_by(lambda total: total[0]))
    found = (
        joined.map(lambda pair: pair[1])
        .key_by(lambda pair: (pair[0]["pod_phase"], pair[0]["num_gpu"]))
        .sum(lambda pair: 10**9 * pair[0]["cpu_milli"] // pair[1][1])
    )

    assert sorted(found.collect(shared.client())) == sorted(shares.items())


@pytest.mark.slow
@pytest.mark.parametrize("operator", ["fold", "reduce", "join"])
def test_ten_times_the_budget_with_one_hot_key_stays_near_the_budget(shared, operator):
    budget, overhead, width = 16 * 2**20, 16 * 2**20, 400
    count = 2 * 10 * budget // width  # Even the half on keys of their own is ten times the budget.

    def with_peak(batch):
        status = Path("/proc/self/status").read_text()
        return [(len(batch), int(status.partition("VmHWM:")[2].split()[0]) * 1024)]

    def run(count):
        source = Flow(parallelism=1, memory_budget=budget).from_iterable([count]).flat_map(range)
        keyed = source.map(lambda n: (n % 2 * n, str(n).zfill(width))).key_by(lambda record: record[0])
        if operator == "fold":
            result = keyed.fold("", lambda most, record: max(most, record[1]))
        elif operator == "reduce":
            result = keyed.reduce(max)
        else:
            odd = source.filter(lambda n: n % 2 or not n).map(lambda n: str(n).zfill(width))
            result = keyed.join(odd.key_by(int))
        sizes, peaks = zip(*result.map_batches(with_peak).collect(shared.client()), strict=True)
        assert sum(sizes) == (count if operator == "join" else count // 2 + 1)
        return max(peaks)

    idle, peak = run(2), run(count)
    print(f"{operator}: {idle / 2**20:.0f} MiB idle, {peak / 2**20:.0f} MiB at the peak")
    assert peak - idle < budget + overhead


def test_a_retry_does_not_hold_the_memory_of_the_attempt_that_failed(shared):
    def fail_once(so_far, number):
        if os.environ["SLOTYARD_ATTEMPT"] == "0":
            if number:
                raise ValueError
            sys.accumulator = weakref.ref(so_far)
            return so_far
        return "held" if getattr(sys, "accumulator", lambda: None)() is not None else "freed"

    keyed = Flow(parallelism=1, throttle=1, retries=1).from_iterable([0, 1]).key_by(lambda _: "key")
    assert keyed.fold(set(), fail_once).collect(shared.client()) == [("key", "freed")]


def hooks(log):
    def note(text):
        with log.open("a") as file:
            print(text, os.environ["SLOTYARD_NODE"][:4], file=file)

    return {
        "on_created": lambda: note("created"),
        "on_finished": lambda: note("finished"),
        "on_failed": lambda error: note(f"failed {'ValueError' in error}"),
        "on_cancelled": lambda: note("cancelled"),
    }


def test_collect_runs_each_sink_once_and_hooks_run_in_slots(shared, tmp_path):
    flow = Flow(parallelism=2, **hooks(tmp_path / "log"))
    numbers = flow.from_iterable(range(50_000))
    numbers.key_by(lambda n: n % 2).count().write_jsonl(tmp_path / "out")

    assert numbers.collect(shared.client()) == list(range(50_000))
    assert sorted(map(json.loads, parts(tmp_path / "out"))) == [[0, 25_000], [1, 25_000]]
    assert lines_of(tmp_path / "log") == ["created node", "finished node"]

    (tmp_path / "out").rename(tmp_path / "moved")
    assert numbers.filter(lambda n: n < 0).collect(shared.client()) == []
    assert not (tmp_path / "out").exists()


def test_a_failure_names_its_cause_and_leaves_no_output(shared, tmp_path):
    (tmp_path / "a.txt").write_text("1\n" * 10)
    (tmp_path / "b.txt").write_text("one\n")
    flow = Flow(parallelism=1, **hooks(tmp_path / "log"))
    lines = flow.read_text(tmp_path / "*.txt")
    lines.write_text(tmp_path / "copy")
    lines.rebalance().map(lambda line: int(line), name="parse").write_text(tmp_path / "out")

    with pytest.raises(JobFailed, match=r"operator parse \(test_flows.py:\d+\) failed on .*b.txt") as failure:
        flow.run(shared.client())

    assert "lambda line: int(line)" in failure.value.__notes__[0]
    assert "slotyard/runner" not in failure.value.__notes__[0]
    assert [*tmp_path.glob("copy/*"), *tmp_path.glob("out/*")] == []
    assert lines_of(tmp_path / "log") == ["created node", "failed True node"]


@pytest.mark.slow
@pytest.mark.parametrize("exchange", ["blocking", "pipelined"])
def test_a_retry_adds_no_duplicates(shared, tmp_path, exchange):
    def fails_once(number):
        if number == 49_999 and not (tmp_path / "failed").exists():
            (tmp_path / "failed").touch()
            raise OSError("flaky")
        return number

    flow = Flow(parallelism=2, exchange=exchange, restart=FixedDelay(1, delay="10ms"))
    numbers = flow.from_iterable(range(50_000)).rebalance().map(fails_once)
    numbers.write_text(tmp_path / "out")

    assert sorted(numbers.collect(shared.client())) == list(range(50_000))
    assert sorted(map(int, parts(tmp_path / "out"))) == list(range(50_000))
    assert (tmp_path / "failed").exists()


@pytest.mark.slow
def test_a_submitted_flow_can_be_cancelled(shared, tmp_path):
    flow = Flow(parallelism=1, **hooks(tmp_path / "log"))
    started = flow.from_iterable([1]).map(lambda _: ((tmp_path / "started").touch(), time.sleep(600)))
    started.write_text(tmp_path / "out")

    async def submit_and_cancel():
        async with AsyncClient(shared.access) as client:
            job = await client.submit(flow)
            until((tmp_path / "started").exists)
            await job.cancel()
            await job.wait(60)

    with pytest.raises(JobFailed, match="cancelled"):
        asyncio.run(submit_and_cancel())
    assert lines_of(tmp_path / "log") == ["created node", "cancelled node"]
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.slow
def test_an_error_in_a_hook_is_only_a_warning(shared, tmp_path, capsys):
    flow = Flow(parallelism=1, on_finished=lambda: 1 / 0)
    flow.from_iterable([1]).write_text(tmp_path / "out")

    status = flow.run(client := shared.client())

    assert parts(tmp_path / "out") == ["1"]
    assert "the hook on_finished raised ZeroDivisionError" in capsys.readouterr().err
    assert "1 / 0" in client.job(status.id).logs()


@pytest.mark.slow
def test_a_wide_flow_with_a_large_function_finishes_on_one_slot_in_its_cwd(shared, tmp_path):
    (tmp_path / "in.txt").write_text("".join(f"{number}\n" for number in range(100)))
    table = {str(number): number % 7 for number in range(50_000)}
    counts = Flow(parallelism=20, throttle=1, cwd=tmp_path).read_text("*.txt").key_by(table.get).count()
    counts.write_text("out")
    assert dict(counts.collect(shared.client())) == Counter(number % 7 for number in range(100))
    assert len(parts(tmp_path / "out")) == 7


@pytest.mark.slow
def test_a_script_with_its_own_classes_and_modules_runs_on_a_temporary_cluster(tmp_path):
    (tmp_path / "parity.py").write_text("def of(number):\n    return number % 2\n")
    (tmp_path / "main.py").write_text(
        "import dataclasses, parity, slotyard\n"
        "@dataclasses.dataclass(frozen=True)\nclass Key:\n    odd: int\n"
        "numbers = slotyard.Flow('script', parallelism=5, strategy='eager').from_iterable(range(9))\n"
        "counts = numbers.key_by(lambda number: Key(parity.of(number))).count()\n"
        "assert dict(counts.collect()) == {Key(0): 5, Key(1): 4}\n"
    )
    done = subprocess.run([sys.executable, tmp_path / "main.py"], capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    assert "using a temporary one" in done.stderr
