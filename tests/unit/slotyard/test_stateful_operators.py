"""Streaming operators agree with plain Python, through snapshots and changes of parallelism."""

import random
from collections import Counter, defaultdict
from datetime import UTC, datetime
from functools import partial
from math import inf

import pytest

from slotyard.runner.program import OperatorFailed
from slotyard.runner.stateful import accumulators, windows
from slotyard.runner.stateful.event_time import seconds_of
from slotyard.runner.stateful.process import Process
from slotyard.runner.stateful.running import Running, RunningCount, RunningJoin
from slotyard.runner.stateful.timers import Timers
from slotyard.runner.stateful.transforms import Filter, FlatMap, KeyBy, Map, MapBatches
from slotyard.runner.stateful.windows import MICROSECONDS, FixedWindows, Sessions, Shape
from slotyard.runner.streaming.base import Batch, Counts, State, StreamPlace
from slotyard.runner.streaming.groups import groups_of, owned_groups, owner

GROUPS = 8
KEYS = ["a", "b", 3, (1, "x"), None, 2.5]
SEEDS = range(12)


class Out:
    def __init__(self, sides=()):
        self.batches, self.sides = [], {side: [] for side in sides}
        self.watermark = -inf

    @property
    def records(self):
        return [record for batch in self.batches for record in batch.records]

    def emit(self, batch):
        assert batch.records
        assert batch.times is None or len(batch.times) == len(batch.records)
        self.batches.append(batch)

    def emit_side(self, output, batch):
        self.sides.get(output, []).extend(batch.records)

    def has_side(self, output):
        return output in self.sides

    def advance(self, watermark):
        self.watermark = watermark


class Subtasks:
    """All the subtasks of one keyed operator."""

    def __init__(self, make, sides=()):
        self.make, self.out, self.counts = make, Out(sides), Counts()
        self.operators = []
        self.rescale(1)

    def rescale(self, width):
        states = [operator.snapshot() for operator in self.operators]
        keyed = {group: data for state in states for group, data in state.keyed.items()}
        union = [item for state in states for item in state.union]
        place = partial(StreamPlace, "op (job.py:1)", self.out, key_groups=GROUPS, counts=self.counts)
        self.operators = [self.make(place(index, width)) for index in range(width)]
        for index, operator in enumerate(self.operators):
            own = {group: keyed[group] for group in owned_groups(index, width, GROUPS) if group in keyed}
            operator.restore(State(own, union=union))

    def push(self, events, edge=0):
        """Each is a key, a time and a record."""
        shares = defaultdict(list)
        for event, group in zip(events, groups_of([key for key, _, _ in events], GROUPS), strict=True):
            shares[owner(group, len(self.operators), GROUPS)].append(event)
        for index, share in shares.items():
            keys, times, records = map(list, zip(*share, strict=True))
            self.operators[index].push(Batch(records, "in", times, keys, edge=edge))

    def advance(self, watermark):
        for operator in self.operators:
            operator.advance(watermark)

    def tick(self, now):
        for operator in self.operators:
            if operator.due() <= now:
                operator.tick(now)


def run(make, seed):
    """Returns the subtasks, and each event with the watermark that preceded it."""
    rng, subtasks = random.Random(seed), Subtasks(make, ["late"])
    seen, now, watermark = [], -20, -inf
    for _ in range(25):
        now += rng.choice([0, 1, 2, 9])
        events = [
            (rng.choice(KEYS), now - rng.choice([0, 0.5, 1, 3, 6, 14]), [len(seen) + n])
            for n in range(rng.randint(1, 6))
        ]
        seen += [(key, time, record[0], watermark) for key, time, record in events]
        subtasks.push(events)
        if rng.random() < 0.6:
            subtasks.advance(watermark := now - 4)
        if rng.random() < 0.3:
            subtasks.rescale(rng.randint(1, 4))
    subtasks.advance(inf)
    subtasks.rescale(2)
    subtasks.advance(inf)
    return subtasks, seen


def extend(so_far, record):
    so_far += record
    return so_far


AGGREGATES = {
    "count": (accumulators.Count(), len),
    "sum": (accumulators.Sum(lambda record: record[0]), sum),
    "reduce": (accumulators.Reduce(extend), list),
    "fold": (accumulators.Fold([], extend), list),
}


def by_key(records):
    found = defaultdict(list)
    for key, *rest in records:
        found[key].append(tuple(rest))
    return found


@pytest.mark.parametrize("kind", AGGREGATES)
def test_running_aggregates_answer_each_record_with_a_value_of_its_own(kind):
    accumulator, model = AGGREGATES[kind]
    make = partial(RunningCount, False) if kind == "count" else partial(Running, accumulator, False)
    for seed in SEEDS:
        subtasks, seen = run(make, seed)
        numbers, expected = defaultdict(list), []
        for key, _, number, _ in seen:
            numbers[key].append(number)
            expected.append((key, model(numbers[key])))
        assert by_key(subtasks.out.records) == by_key(expected), seed


def test_a_snapshot_holds_keys_that_came_before_and_after_earlier_ones():
    subtasks, expected = Subtasks(partial(RunningCount, False)), Counter()
    for keys in range(5000), range(4990, 5010), range(0, 5020, 7):
        subtasks.push([(key, 0, key) for key in keys])
        subtasks.operators[0].snapshot()
        expected.update(keys)
    subtasks.rescale(3)
    subtasks.push([(key, 0, key) for key in expected])
    assert dict(subtasks.out.records) == {key: count + 1 for key, count in expected.items()}


@pytest.mark.parametrize("kind", AGGREGATES)
@pytest.mark.parametrize(("size", "slide"), [(5, 5), (6, 2), (7, 3)])
def test_fixed_windows_hold_the_records_that_came_in_time(kind, size, slide):
    accumulator, model = AGGREGATES[kind]
    shape = Shape(size * MICROSECONDS, slide * MICROSECONDS, True)
    for seed in SEEDS[:5]:
        subtasks, seen = run(partial(FixedWindows, shape, accumulator, False), seed)
        held, late = defaultdict(list), []
        for key, time, number, watermark in seen:
            starts = [s for s in range(-60, 300, slide) if s <= time < s + size and s + size > watermark]
            late += [] if starts else [[number]]
            for start in starts:
                held[key, start, start + size].append(number)
        assert len(subtasks.out.records) == len(held)
        assert {each[:3]: each[3] for each in subtasks.out.records} == {
            window: model(numbers) for window, numbers in held.items()
        }
        assert (sorted(subtasks.out.sides["late"]), subtasks.counts.late) == (late, len(late))
        assert late
        for batch in subtasks.out.batches:
            assert all(r[1] <= time < r[2] for r, time in zip(batch.records, batch.times, strict=True))


def model_sessions(seen, gap):
    """Each is a key and the times and numbers of its records."""
    done, open_, late = [], [], 0
    for key, time, number, watermark in seen:
        done += [each for each in open_ if max(each[1])[0] + gap <= watermark]
        open_ = [each for each in open_ if each not in done]
        met = [each for each in open_ if each[0] == key and any(abs(t - time) < gap for t, _ in each[1])]
        if not met and time + gap <= watermark:
            late += 1
        else:
            joined = key, [(time, number), *(entry for each in met for entry in each[1])]
            open_ = [each for each in open_ if each not in met] + [joined]
    return done + open_, late


@pytest.mark.parametrize("kind", AGGREGATES)
def test_sessions_merge_when_a_record_bridges_them(kind):
    accumulator, model = AGGREGATES[kind]
    for seed in SEEDS:
        subtasks, seen = run(partial(Sessions, Shape(3 * MICROSECONDS, 0, True), accumulator, False), seed)
        sessions, late = model_sessions(seen, 3)
        expected = [
            (key, float(min(held)[0]), float(max(held)[0] + 3), model([number for _, number in sorted(held)]))
            for key, held in sessions
        ]
        found = subtasks.out.records
        if kind == "reduce":  # Only a fold is promised its records in order.
            found, expected = ([(*each[:3], sorted(each[3])) for each in both] for both in (found, expected))
        assert Counter(map(repr, found)) == Counter(map(repr, expected)), seed
        assert subtasks.counts.late == late


@pytest.mark.parametrize(
    ("maker", "slide", "expected"),
    [
        (FixedWindows, 10, [("a", 100, 110, 2), ("a", 110, 120, 1)]),
        (Sessions, 0, [("a", 101, 118, 2), ("a", 118, 128, 1)]),
    ],
)
def test_windows_in_processing_time_follow_a_clock_that_may_go_back(monkeypatch, maker, slide, expected):
    shape = Shape(10 * MICROSECONDS, slide * MICROSECONDS, False)
    subtasks = Subtasks(partial(maker, shape, accumulators.Count(), False))
    for now in (101, 108):
        monkeypatch.setattr(windows, "clock", lambda now=now: now)
        subtasks.push([("a", 0, "x")])
    subtasks.advance(500)
    subtasks.tick(109.9)
    assert subtasks.out.records == []
    subtasks.rescale(3)
    subtasks.tick(118)
    assert subtasks.out.records == expected[:1]
    subtasks.push([("a", 0, "x")])
    subtasks.advance(inf)
    assert subtasks.out.records == expected


def test_a_join_pairs_each_record_with_all_of_the_other_side():
    for seed in SEEDS:
        rng, sides = random.Random(seed), ([], [])
        subtasks = Subtasks(partial(RunningJoin, False, [0]))
        for number in range(30):
            edge, key = rng.randrange(2), rng.choice(KEYS)
            sides[edge].append((key, number))
            subtasks.push([(key, 0, number)], edge)
            if rng.random() < 0.2:
                subtasks.rescale(rng.randint(1, 4))
        expected = [(key, (a, b)) for key, a in sides[0] for other, b in sides[1] if key == other]
        assert Counter(subtasks.out.records) == Counter(expected)


def test_timers_and_state_survive_rescales_and_cancelled_timers_do_not_fire():
    def note(record, context):
        if context.state:
            context.cancel_timer(context.state[-1])
        context.state = [*(context.state or []), context.time + 5]
        context.set_timer(context.time + 5)

    def on_timer(context):
        yield context.key, context.time, len(context.state)
        context.state = None

    for seed in SEEDS:
        rng, subtasks = random.Random(seed), Subtasks(partial(Process, note, on_timer, True, False))
        now, pending, expected = 0, {}, []
        for _ in range(40):
            now, key = now + rng.choice([1, 2, 4]), rng.choice(KEYS[:3])
            subtasks.advance(now)
            expected += [(each, *pending.pop(each)) for each in list(pending) if pending[each][0] <= now]
            assert by_key(subtasks.out.records) == by_key(expected)
            subtasks.push([(key, now, "x")])
            pending[key] = now + 5, pending.get(key, (0, 0))[1] + 1
            if rng.random() < 0.3:
                subtasks.rescale(rng.randint(1, 4))
        subtasks.advance(inf)
        assert by_key(subtasks.out.records) == by_key(expected + [(k, *v) for k, v in pending.items()])
        assert all(operator.snapshot().keyed == {} for operator in subtasks.operators)


def test_a_timer_that_sets_the_next_lets_the_input_end():
    def start(record, context):
        context.state = []
        context.set_timer(10, "processing")

    def again(context):
        context.state.append(context.time)
        context.set_timer(context.time + 10, context.timer)
        return [context.state]

    subtasks = Subtasks(partial(Process, start, again, False, False))
    subtasks.push([("a", 0, "x")])
    subtasks.rescale(2)
    subtasks.tick(25)
    subtasks.advance(inf)
    assert subtasks.out.records == [[10], [10, 20], [10, 20, 30]]


@pytest.mark.parametrize(
    ("function", "on_timer", "message"),
    [
        (lambda record, context: (context.key, 1), None, "returned a tuple; yield records"),
        (lambda record, context: context.set_timer(1, "processing"), None, "give process an on_timer"),
        (lambda record, context: context.set_timer(1), print, "have no event times"),
        (lambda record, context: context.set_timer(1, "wall"), print, "not 'wall'"),
    ],
)
def test_process_explains_its_misuse(function, on_timer, message):
    with pytest.raises(OperatorFailed, match=message):
        Subtasks(partial(Process, function, on_timer, False, False)).push([("a", 0, "x")])


def test_cancelled_timers_do_not_pile_up():
    timers = Timers()
    timers.add(0, "first")
    for time in range(1, 2000):
        timers.add(time, "key")
        timers.remove(time - 1, "key")
    assert len(timers._heap) < 100
    assert list(timers.take(inf)) == [(0, "first"), (1999, "key")]


def lines():
    return Batch(["1", "x", "3", "y"], "in.txt", [1.0, 2.0, 3.0, 4.0], locate=lambda at: f"in.txt:{at + 1}")


STEPS = {
    "map": (partial(Map, int), [1, 3]),
    "filter": (partial(Filter, int), ["1", "3"]),
    "flat_map": (partial(FlatMap, lambda text: [int(text)]), [1, 3]),
    "map_batches": (partial(MapBatches, lambda texts: list(map(int, texts)), 3, False), [1, 3]),
    "key_by": (partial(KeyBy, int), ["1", "3"]),
}


@pytest.mark.parametrize("kind", STEPS)
def test_a_bad_record_fails_or_is_skipped_or_diverted(kind, capsys):
    make, expected = STEPS[kind]
    where = "in.txt" if kind == "map_batches" else "the record 'x' from in.txt:2"
    with pytest.raises(OperatorFailed, match=f"operator op failed on {where}: ValueError"):
        make(False, StreamPlace("op", Out())).push(lines())

    for skips, sides in (True, []), (False, ["bad"]):
        place = StreamPlace("op", out := Out(sides))
        make(skips, place).push(lines())
        assert (out.records, place.counts.bad) == (expected, 2)
        assert [time for batch in out.batches for time in batch.times] == [1, 3]
    assert "operator op skipped the record 'y' from in.txt:4: ValueError" in capsys.readouterr().err
    assert [(bad["record"], bad["position"]) for bad in out.sides["bad"]] == [
        ("x", "in.txt:2"),
        ("y", "in.txt:4"),
    ]


def test_a_position_outlasts_a_filter():
    Filter(lambda text: text in "3y", False, StreamPlace("op", out := Out())).push(lines())
    with pytest.raises(OperatorFailed, match=r"'y' from in\.txt:4"):
        Map(int, False, StreamPlace("op", Out())).push(out.batches[0])


def test_invalid_keys_and_terms_are_bad_records_that_leave_state_alone():
    place = StreamPlace("op", out := Out())
    KeyBy(lambda record: record, True, place).push(Batch(["a", [1], float("nan"), (1, 2.0), object()]))
    assert (out.batches[0].keys, place.counts.bad) == (["a", (1, 2.0)], 3)

    subtasks = Subtasks(partial(Running, accumulators.Sum(), True))
    subtasks.push([("a", 0, "text"), ("a", 0, 1), ("a", 0, None), ("a", 0, True)])
    assert (subtasks.out.records, subtasks.counts.bad) == ([("a", 1), ("a", 2)], 2)


def test_a_missing_module_is_not_the_records_fault():
    with pytest.raises(OperatorFailed, match="ModuleNotFoundError"):
        Map(__import__, True, StreamPlace("op", Out())).push(Batch(["no_such_module"]))


def test_map_batches_keeps_no_times_that_it_cannot_match():
    with pytest.raises(OperatorFailed, match="made 1 records of 4"):
        MapBatches(lambda texts: texts[:1], 9, False, True, StreamPlace("op", Out())).push(lines())


def test_times_are_seconds_or_datetimes():
    assert seconds_of(datetime(1970, 1, 2)) == seconds_of(datetime(1970, 1, 2, tzinfo=UTC)) == 86_400
    for wrong, message in (1.7e12, "milliseconds"), (float("nan"), "not a time"), ("12", "not a str"):
        with pytest.raises(OperatorFailed, match=message):
            seconds_of(wrong)


def test_a_record_looks_at_few_of_its_keys_open_sessions():
    looks = []

    class Session(tuple):
        def __iter__(self):
            looks.append(self)
            return super().__iter__()

        def __getitem__(self, index):
            looks.append(self)
            return super().__getitem__(index)

    subtasks = Subtasks(partial(Sessions, Shape(3 * MICROSECONDS, 0, True), accumulators.Count(), False))
    subtasks.push([("a", 4.0 * number, None) for number in range(200)])
    subtasks.advance(500)
    held = subtasks.operators[0].open["a"]
    held.update({end: Session(session) for end, session in held.items()})

    subtasks.push([("a", 602.0, None)])

    assert len(looks) < 10
    subtasks.advance(inf)
    assert len(subtasks.out.records) == 199
    assert ("a", 600, 607, 3) in subtasks.out.records
