"""What a streaming flow becomes, and the mistakes that are refused with no cluster."""

import re

import pytest

from slotyard import Flow, InvalidRequest


def streaming(**settings):
    return Flow("job", mode="streaming", **settings)


def explained(flow, capsys):
    flow.explain()
    return re.sub(r" \(test_streaming_graphs.py:\d+\)", "", capsys.readouterr().out).splitlines()


def test_explain_prints_checkpoints_side_outputs_and_state(capsys):
    flow = streaming(parallelism=2, checkpoint_interval="1m", checkpoint_dir="/saved", restore_from="/old")
    rows = flow.from_iterable([1], event_time=float, max_delay=5, idle_after="1m", name="rows")
    totals = rows.key_by(str).window("1h", slide="5m").sum(name="totals")
    totals.write_text("out")
    totals.late_records().write_text("late", parallelism=1)

    assert explained(flow, capsys) == [
        "flow job: streaming, scheduler adaptive, parallelism 2",
        "checkpoints every 1m, in /saved",
        "restored from /old",
        "",
        "chains",
        "  rows.event_time.key_by: parallelism of the flow",
        "    rows from_iterable",
        "    event_time up to 5s late, idle after 1m",
        "    key_by",
        "  totals.write_text: parallelism of the flow",
        "    totals window_sum windows of 3600s every 300s in event time",
        "    write_text out",
        "  write_text-2: parallelism 1",
        "    write_text-2 late",
        "",
        "edges",
        "  rows.event_time.key_by -> totals.write_text: keyed by key_by, pipelined",
        "  totals.write_text -> write_text-2: rebalance, late records, pipelined",
        "",
        "state, by operator name",
        "  rows: from_iterable",
        "  totals: sum over windows of 3600s every 300s in event time",
        "  write_text: write_text",
        "  write_text-2: write_text",
    ]


def test_default_names_of_state_survive_new_stateless_steps(capsys):
    def state(step):
        flow = streaming()
        counts = step(step(flow.from_iterable([1])).key_by(str).count()).key_by(str).count()
        step(counts).write_text("out")
        lines = explained(flow, capsys)
        return lines[lines.index("state, by operator name") + 1 :]

    assert state(lambda stream: stream) == state(lambda stream: stream.map(str).filter(bool))
    assert "  count-2: count" in state(lambda stream: stream)


def test_two_operators_cannot_share_a_name():
    flow = streaming()
    flow.from_iterable([1], name="same").key_by(str).count(name="same")
    with pytest.raises(InvalidRequest, match="two operators are named 'same'"):
        flow.explain()


@pytest.mark.parametrize(
    "settings",
    [
        {"checkpoint_interval": 0},
        {"checkpoint_timeout": 1},
        {"checkpoint_dir": "here"},
        {"restore_from": "there"},
        {"allow_dropped_state": True},
        {"key_groups": 8},
        {"on_error": "skip"},
    ],
)
def test_a_batch_flow_refuses_streaming_settings(settings):
    with pytest.raises(InvalidRequest, match=f"{next(iter(settings))} is for streaming flows"):
        Flow(**settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"checkpoint_interval": -1}, "checkpoint_interval"),
        ({"checkpoint_timeout": 0}, "above zero"),
        ({"restore_from": ""}, "not a path"),
        ({"key_groups": 2, "parallelism": 3}, "below the parallelism"),
        ({"key_groups": 0}, "key_groups"),
        ({"on_error": "ignore"}, "unknown on_error"),
        ({"exchange": "blocking"}, "blocking edge"),
        ({"memory_budget": "1G"}, "for batch mode"),
        ({"scheduler": "adaptive-batch"}, "adaptive scheduler"),
        ({"parallelism": 2, "min_parallelism": 3}, "min_parallelism"),
    ],
)
def test_bad_settings_are_refused_when_the_flow_is_made(settings, message):
    with pytest.raises(InvalidRequest, match=message):
        streaming(**settings)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda flow: flow.from_iterable([1], event_time=float),
        lambda flow: flow.from_iterable([1]).key_by(str).window(1),
        lambda flow: flow.from_iterable([1]).key_by(str).process(print),
        lambda flow: flow.from_iterable([1]).map(str).bad_records(),
        lambda flow: flow.read_text("in", watch=True),
    ],
)
def test_a_batch_flow_points_to_streaming_mode(mistake):
    with pytest.raises(InvalidRequest, match='mode="streaming"'):
        mistake(Flow())


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda timed, plain: plain.key_by(str).window(1), "no event times"),
        (lambda timed, plain: timed.union(plain).key_by(str).window(1), "no event times"),
        (lambda timed, plain: timed.bad_records().key_by(str).window(1), "no event times"),
        (lambda timed, plain: timed.key_by(str).window(), "a size or a gap"),
        (lambda timed, plain: timed.key_by(str).window(1, gap=1), "a size or a gap"),
        (lambda timed, plain: timed.key_by(str).window(0), "above zero"),
        (lambda timed, plain: timed.key_by(str).window(1, slide=2), "in no window"),
        (lambda timed, plain: timed.key_by(str).window("1d", slide=1), "86,400 windows"),
        (lambda timed, plain: timed.key_by(str).window(1, time="wall"), "unknown time"),
        (lambda timed, plain: timed.key_by(str).window(1).count().map(str).late_records(), "straight from"),
        (lambda timed, plain: timed.key_by(str).join(plain.key_by(str), "left"), "no left join"),
    ],
)
def test_mistakes_are_refused_where_they_are_made(mistake, message):
    flow = streaming()
    with pytest.raises(InvalidRequest, match=message):
        mistake(flow.from_iterable([1], event_time=float), flow.from_iterable([1]))


def test_a_sources_keywords_are_checked():
    with pytest.raises(InvalidRequest, match="give the source an event_time"):
        streaming().read_text("in", max_delay=1)
    with pytest.raises(TypeError, match="unexpected keyword argument 'max_dealy'"):
        streaming().read_text("in", max_dealy=1)


def test_a_stream_cannot_overwrite_what_it_reads(tmp_path):
    flow = streaming()
    flow.read_text(tmp_path).write_text(tmp_path, overwrite=True)
    with pytest.raises(InvalidRequest, match=re.escape(str(tmp_path))):
        flow.explain()
