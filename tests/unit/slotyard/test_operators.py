"""Operators against plain Python, with budgets so small that they spill."""

import itertools
import operator
import threading
import traceback
from collections import Counter, defaultdict, namedtuple
from dataclasses import dataclass

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slotyard import Flow
from slotyard.runner.operators.weights import measure
from slotyard.runner.program import OperatorFailed
from tests.flows import collect_here

# -1 and -2 have one `hash`, so no spill can part them.
KEYS = st.sampled_from([-1, -2, 1, 1.0, True, None, "a", b"a", ("a", 1), "hot", "hot"]) | st.integers(2, 30)
RECORDS = st.lists(st.tuples(KEYS, st.integers(0, 9)), max_size=40)
BUDGETS = st.sampled_from(["1B", "2Ki", "1Mi"])
first, second = operator.itemgetter(0), operator.itemgetter(1)


def grouped(records):
    groups = defaultdict(list)
    for key, value in records:
        groups[key].append(value)
    return groups


def plain_join(left, right, how):
    lefts, rights = (grouped((record[0], record) for record in side) for side in (left, right))
    no_left, no_right = ([None] * (how in (side, "outer")) for side in ("right", "left"))
    return Counter(
        (key, pair)
        for key in lefts.keys() | rights.keys()
        for pair in itertools.product(lefts.get(key, no_left), rights.get(key, no_right))
    )


def appended(so_far, record):
    so_far.append(record[1])
    return so_far


@settings(max_examples=20)
@given(RECORDS, BUDGETS, st.integers(1, 3), st.booleans())
def test_aggregations_equal_plain_python_and_keep_each_keys_order(records, budget, parallelism, chaining):
    flow = Flow(parallelism=parallelism, memory_budget=budget, chaining=chaining)
    source = flow.from_iterable(records)
    keyed, lists = source.key_by(first), source.map(lambda record: (record[0], [record[1]])).key_by(first)
    joined = lists.reduce(lambda one, other: (one[0], one[1] + other[1])).map(lambda pair: pair[1])
    results = [keyed.count(), keyed.sum(second), joined, keyed.fold([], appended)]
    tagged = [each.map(lambda pair, at=at: ((at, pair[0]), pair[1])) for at, each in enumerate(results)]

    found = collect_here(tagged[0].union(*tagged[1:]))

    assert len(found) == 4 * len(grouped(records))
    assert dict(found) == {
        (at, key): plain(values)
        for key, values in grouped(records).items()
        for at, plain in enumerate([len, sum, list, list])
    }


@settings(max_examples=25)
@given(RECORDS, RECORDS, BUDGETS, st.sampled_from(["inner", "left", "right", "outer"]))
def test_joins_equal_plain_python_in_any_interleaving(left, right, budget, how):
    flow = Flow(memory_budget=budget)
    joined = flow.from_iterable(left).key_by(first).join(flow.from_iterable(right).key_by(first), how)
    assert Counter(collect_here(joined, shuffled=True)) == plain_join(left, right, how)


@pytest.mark.parametrize("how", ["inner", "left", "right", "outer"])
def test_a_join_spills_keys_that_are_too_large_on_both_sides(how):
    def side(keys):
        return [(key, f"{number:<12000}") for number, key in enumerate(keys)]

    left, right = (
        side([-1] * 8 + ["both", "left"] * 14 + [*range(20)]),
        side([-2, "both"] * 14 + [*range(10, 30)]),
    )
    right += side([-1] * 2)
    flow = Flow(parallelism=1, memory_budget="30Ki")
    joined = flow.from_iterable(left).key_by(first).join(flow.from_iterable(right).key_by(first), how)
    assert Counter(collect_here(joined.map(hash))) == Counter(
        map(hash, plain_join(left, right, how).elements())
    )


def test_a_stream_joins_itself():
    keyed = Flow().from_iterable([1, 3, 2]).key_by(lambda number: number % 2)
    assert sorted(map(second, collect_here(keyed.join(keyed)))) == [(1, 1), (1, 3), (2, 2), (3, 1), (3, 3)]


@pytest.mark.parametrize("chaining", [True, False])
def test_without_a_shuffle_records_keep_their_order(chaining):
    numbers = Flow(parallelism=3, chaining=chaining).from_iterable(iter(range(10_000)))
    stream = (
        numbers.filter(lambda n: n % 3).flat_map(lambda n: [n, -n]).map_batches(list, batch_size=7).map(str)
    )
    assert collect_here(stream) == [str(m) for n in range(10_000) if n % 3 for m in (n, -n)]


@pytest.mark.parametrize(
    "lines", [["a b", "c", "", "\td\u2003e\n"] * 9, [" "], ["long line " * 10_000, "end"]]
)
def test_lines_split_into_the_same_words_together_as_alone(lines):
    words = Flow(parallelism=1).from_iterable(lines).flat_map(str.split)
    assert collect_here(words) == [word for line in lines for word in line.split()]


@pytest.mark.parametrize("key", [lambda n: n, lambda n: -n, lambda n, m=5: m, lambda n, m=5: n, lambda *n: n])
def test_only_an_identity_function_is_not_called(key):
    assert collect_here(Flow().from_iterable([1]).key_by(key).count()) == [(key(1), 1)]


def test_rebalance_deals_evenly_and_broadcast_repeats():
    source = Flow(parallelism=3).from_iterable(range(99), parallelism=1)
    assert collect_here(source.rebalance().map_batches(lambda batch: [len(batch)])) == [33] * 3
    assert collect_here(source.broadcast(parallelism=2).map(abs)) == [*range(99)] * 2


def test_batches_have_the_size_asked_for():
    stream = (
        Flow(parallelism=1).from_iterable(range(25)).map_batches(lambda batch: [len(batch)], batch_size=10)
    )
    assert collect_here(stream) == [10, 10, 5]


def test_arrow_batches_have_every_records_columns():
    rows = Flow(parallelism=1).from_iterable([{"a": 1}, {"a": 2, "b": "x"}])
    stream = rows.map_batches(lambda batch: batch.select(["b"]), format="arrow")
    assert collect_here(stream) == [{"b": None}, {"b": "x"}]


def test_an_endless_expansion_of_large_records_moves_on_in_small_batches():
    def endless(_):
        for number in itertools.count():
            assert number < 100, "nothing has been emitted"
            yield bytes(100_000)

    stream = Flow().from_iterable([1]).flat_map(endless).map_batches(lambda batch: 1 / 0, batch_size=50)
    with pytest.raises(OperatorFailed, match="ZeroDivisionError"):
        collect_here(stream)


def test_a_branch_does_not_see_what_its_sibling_changes(tmp_path):
    rows = Flow(parallelism=1).from_iterable([{"n": [1]}, {"n": [2]}])
    rows.map(lambda row: row["n"].pop()).write_text(tmp_path / "out")
    rows.map(lambda row: row["n"].pop()).write_text(tmp_path / "again")
    assert collect_here(rows.map(lambda row: row["n"].pop())) == [1, 2]


def test_records_and_keys_may_be_of_local_classes():
    @dataclass(frozen=True)
    class Cell:
        row: int

    counts = Flow().from_iterable(range(10)).map(lambda n: Cell(n % 2)).key_by(lambda cell: cell).count()
    assert dict(collect_here(counts)) == {Cell(0): 5, Cell(1): 5}


def test_one_accumulator_far_larger_than_the_rest_is_measured():
    accumulators = [(1, [0])] * 1000 + [(1, {"inner": [str(n).zfill(1000) for n in range(10_000)]})]
    assert 10_000_000 < measure(accumulators) < 12_000_000


@pytest.mark.parametrize("kind", [bool, numpy.bool_])
def test_a_sum_of_truths_counts_them(kind):
    records = Flow(parallelism=1).from_iterable([("a", 1), ("a", 1), ("a", 0), ("b", 1), ("c", 0)])
    totals = records.key_by(first).sum(lambda record: kind(record[1]))
    assert repr(sorted(collect_here(totals))) == "[('a', 2), ('b', 1), ('c', 0)]"


def test_a_sum_takes_a_tuple_with_an_addition_of_its_own():
    class Vector(namedtuple("Vector", "x y")):
        def __add__(self, other):
            return Vector(self.x + other.x, self.y + other.y)

    vectors = Flow(parallelism=1).from_iterable([Vector(1, 2), Vector(3, 4)])
    assert collect_here(vectors.key_by(len).sum()) == [(2, (4, 6))]


def test_weighing_asks_only_arrays_for_their_size():
    class Row(dict):
        __getattr__ = dict.__getitem__

    assert 8000 < measure([(Row(a=1), numpy.zeros(2000)[:1000])]) < 9000


def stop(*_):
    raise StopIteration


@pytest.mark.parametrize(
    "build",
    [
        lambda lines: lines.map(stop, name="mine"),
        lambda lines: lines.rebalance().flat_map(stop, name="mine"),
        lambda lines: lines.filter(stop, name="mine"),
        lambda lines: lines.map_batches(stop, name="mine"),
        lambda lines: lines.key_by(stop, name="mine").count(),
        lambda lines: lines.key_by(len).sum(stop, name="mine"),
        lambda lines: lines.key_by(len).reduce(stop, name="mine"),
    ],
)
def test_an_error_names_the_operator_and_the_file_and_shows_only_the_users_frames(build, tmp_path):
    (tmp_path / "in.txt").write_text("a\nb\n")
    pattern = r"operator mine \(test_operators.py:\d+\) failed on .*in.txt: .*StopIteration"
    with pytest.raises(OperatorFailed, match=pattern) as failure:
        collect_here(build(Flow(parallelism=1).read_text(tmp_path / "in.txt").map(str)))
    shown = "".join(traceback.format_exception(failure.value.__cause__))
    assert "raise StopIteration" in shown
    assert "slotyard/runner" not in shown


def test_an_error_in_a_converter_has_its_traceback(tmp_path):
    (tmp_path / "in.csv").write_text("a\n1\n")
    with pytest.raises(OperatorFailed, match=r"in\.csv:2: cannot convert") as failure:
        collect_here(Flow().read_csv(tmp_path / "in.csv", converters={"a": stop}))
    shown = "".join(traceback.format_exception(failure.value.__cause__))
    assert "raise StopIteration" in shown
    assert "slotyard/runner" not in shown


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda words: words.key_by(list).count(), "key_by .* unhashable type: 'list'"),
        (lambda words: words.key_by(lambda w: float(w)).fold(0, max), "key_by .* not equal to itself"),
        (lambda words: words.key_by(len).sum(), "sum adds numbers, and got a str"),
        (lambda words: words.map(numpy.str_).key_by(len).sum(), "sum adds numbers, and got a str_"),
        (lambda words: words.map(namedtuple("Row", "a")).key_by(len).sum(), "and got a Row"),
        (lambda words: words.key_by(len).sum(lambda _: None), "and got a NoneType"),
        (lambda words: words.map(len).flat_map(str.split), "flat_map .* 'split' .* 'int'"),
        (lambda words: words.flat_map(len), "flat_map .* 'int' object is not iterable"),
        (lambda words: words.map_batches(dict.fromkeys), "returned a dict; return a list"),
        (lambda words: words.map(lambda _: threading.Lock()), "collect .* has to be pickled"),
        (lambda words: words.map(lambda _: __import__("sys").exit(3)), "map .* SystemExit: 3"),
    ],
)
def test_bad_records_are_explained(build, message):
    with pytest.raises(OperatorFailed, match=message):
        collect_here(build(Flow(parallelism=1).from_iterable(["1", "nan"])))
