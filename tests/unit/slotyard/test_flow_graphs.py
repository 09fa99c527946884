"""What a flow becomes, and the mistakes that are refused with no cluster."""

import re
import threading
from unittest import mock

import pytest

from slotyard import ExponentialDelay, FailureRate, FixedDelay, Flow, InvalidRequest
from slotyard.flow import pipeline


def explained(flow, capsys):
    flow.explain()
    return re.sub(r" \(test_flow_graphs.py:\d+\)", "", capsys.readouterr().out)


def test_explain_prints_chains_edges_and_regions(capsys):
    flow = Flow("words", parallelism=2)
    words = flow.read_text("in").flat_map(str.split, name="split words")
    words.map(len).write_text("lengths")
    words.key_by(str).count(name="commit").map(str, parallelism=1).write_text("counts")
    words.map(str).filter(bool)

    assert explained(flow, capsys).splitlines() == [
        "flow words: scheduler default, strategy pipelined-region",
        "",
        "chains",
        "  read_text.split-words.map.write_text: parallelism 2",
        "    read_text in",
        "    split words flat_map",
        "    map",
        "    write_text lengths",
        "  commit-2: parallelism 2",
        "    commit count",
        "  map-2.write_text-2: parallelism 1",
        "    map-2",
        "    write_text-2 counts",
        "",
        "edges",
        "  read_text.split-words.map.write_text -> commit-2: keyed by key_by, combined first, blocking",
        "  commit-2 -> map-2.write_text-2: rebalance, blocking",
        "",
        "regions",
        "  read_text.split-words.map.write_text: 2 regions, one for each subtask",
        "  commit-2: 2 regions, one for each subtask",
        "  map-2.write_text-2: one region",
    ]


def test_pipelined_edges_join_regions(capsys):
    flow = Flow(parallelism=3, exchange="pipelined")
    flow.read_text("a").union(flow.read_text("b")).map(str)
    flow.read_jsonl("c").rebalance().filter(bool)
    assert explained(flow, capsys).splitlines()[-2:] == [
        "  read_text, read_text-2, map: 3 regions, one for each index",
        "  read_jsonl, filter: one region",
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"scheduler": "adaptive_batch"}, 'did you mean "adaptive-batch"'),
        ({"strategy": "fast"}, "unknown strategy"),
        ({"mode": "stream"}, "unknown mode"),
        ({"parallelism": 0}, "parallelism: 0 must be"),
        ({"scheduler": "adaptive-batch", "exchange": "pipelined"}, "use blocking edges"),
        ({"strategy": "eager", "exchange": "blocking"}, "make every edge pipelined"),
        ({"min_parallelism": 9, "max_parallelism": 2}, "is above max_parallelism"),
        ({"memory": "1Gi", "memory_budget": "2Gi"}, "must be smaller"),
        ({"retries": 1, "restart": FixedDelay()}, "not both"),
        ({"restart": FailureRate(interval=0)}, "interval must be"),
        ({"restart": ExponentialDelay(initial="2m")}, "at least the initial delay"),
        ({"max_fails": 1}, "cannot have max-fails"),
    ],
)
def test_bad_settings_are_refused_when_the_flow_is_made(settings, message):
    with pytest.raises(InvalidRequest, match=message):
        Flow("bad", **settings)


LOCK = threading.Lock()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda flow, lines: flow.run(), "has no sink"),
        (lambda flow, lines: lines.union(Flow().read_text("b")), "two flows"),
        (lambda flow, lines: lines.key_by(str).join(Flow().read_text("b").key_by(str)), "two flows"),
        (lambda flow, lines: lines.key_by(str).join(lines), "call key_by on both sides"),
        (lambda flow, lines: lines.key_by("name"), r"lambda record: record\['name'\]"),
        (lambda flow, lines: lines.broadcast().key_by(str), "undo the broadcast"),
        (
            lambda flow, lines: lines.map(str, name="a").map(str, name="a").collect(),
            "two operators are named",
        ),
        (lambda flow, lines: lines.map(lambda _: LOCK, name="locked").collect(), "operator locked .* pickle"),
        (lambda flow, lines: lines.key_by(lambda _: LOCK).count().collect(), "operator key_by .* pickle"),
        (lambda flow, lines: flow.from_iterable([LOCK]), "a record cannot be pickled"),
        (lambda flow, lines: list(lines), r"call collect\(\)"),
    ],
)
def test_mistakes_are_refused_before_a_cluster_is_sought(mistake, message, capsys):
    flow = Flow()
    with pytest.raises((InvalidRequest, TypeError), match=message):
        mistake(flow, flow.read_text("a"))
    assert not capsys.readouterr().err


@pytest.mark.parametrize("route", ["rebalance", "broadcast"])
def test_routing_keeps_the_parallelism_of_a_union(route, capsys):
    flow = Flow(parallelism=2)
    getattr(flow.read_text("a").union(flow.read_text("b"), parallelism=5), route)().map(str)
    assert "  map: parallelism 5" in explained(flow, capsys)


def test_a_method_of_the_other_kind_of_stream_names_the_missing_step():
    stream = Flow().read_text("in")
    with pytest.raises(AttributeError, match="call key_by first"):
        stream.count()
    with pytest.raises(AttributeError, match="aggregate it first"):
        stream.key_by(len).collect()
    assert not hasattr(stream, "other")


def test_an_interrupt_says_that_it_cancelled_the_job(monkeypatch, capsys):
    job = mock.Mock(id=7, **{"wait.side_effect": [KeyboardInterrupt, None]})
    monkeypatch.setattr(pipeline, "Job", lambda *_: job)
    with pytest.raises(KeyboardInterrupt):
        pipeline._await(None, mock.Mock(existing=False))
    assert job.cancel.called and "cancelled job 7" in capsys.readouterr().err
