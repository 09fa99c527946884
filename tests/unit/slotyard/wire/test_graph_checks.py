import re
from itertools import product

import pytest
from google.protobuf.json_format import ParseDict
from hypothesis import given
from hypothesis import strategies as st

from slotyard import InvalidRequest, limits
from slotyard.scheduler_names import Scheduler, Strategy, strategy_for
from slotyard.wire.checks import check_spec
from slotyard.wire.graph_checks import find_cycle
from slotyard.wire.v1 import jobs_pb2 as pb

SLOT = {"calls": {"dataflow": True}}
EXPONENTIAL = {"initial": "1s", "max": "60s", "multiplier": 1.5, "jitter": 0.1, "reset": "3600s"}


def command(name, *ranges, **fields):
    array = {"array": {"ranges": [{"first": a, "last": b} for a, b in ranges]}} if ranges else {}
    return {"name": name, "command": {"argv": ["true"]}, **array, **fields}


def operators(name, parallelism=0, **fields):
    return {"name": name, "operators": {"parallelism": parallelism}, **fields}


def edge(producer=0, consumer=1, **fields):
    return {"producer": producer, "consumer": consumer, **fields}


def steps(*vertices, **fields):
    return {"vertices": list(vertices) or [command("a"), command("b")], **fields}


def paired(*vertices):
    return steps(*vertices, edges=[edge(pattern="PATTERN_POINTWISE")])


def flow(*vertices, dataflow=(), **fields):
    return steps(
        *vertices or (operators("a"), operators("b")), dataflow={"slot": SLOT, **dict(dataflow)}, **fields
    )


def restarting(**strategy):
    return flow(dataflow={"restart": strategy})


def check(fields):
    check_spec(ParseDict(fields, pb.JobSpec()))


@pytest.mark.parametrize(
    "fields",
    [
        steps(edges=[edge()], after=[1], after_any=[2], max_fails=0, scheduler="legacy"),
        paired(command("a", (0, 9)), command("b", (0, 4), (5, 9))),
        paired(command("a"), command("b", (0, 0))),
        flow(edges=[edge(), edge(), edge(pattern="PATTERN_BROADCAST", pipelined=True)], after=[3]),
        flow(operators("read -> map", limits.PARALLELISM), dataflow={"blobs": ["0" * 64]}),
        restarting(exponential_delay=EXPONENTIAL),
        restarting(fixed_delay={}),
    ],
)
def test_what_can_run_is_accepted(fields):
    check(fields)


REFUSED = {
    "from 1 vertex": {},
    "limit of 1,000, not 1,001": steps(*(command(f"v{n}") for n in range(1001))),
    "vertex 1 has no name": steps(command("a"), command("")),
    "two vertices are named a": steps(command("a"), command("a")),
    "holds a colon": flow(operators("a:b")),
    "step b: the command is empty": steps(command("a"), {"name": "b"}),
    "10,001 edges": flow(edges=[edge()] * 10_001),
    "names vertex 2": steps(edges=[edge(0, 2)]),
    "names vertex -1": steps(edges=[edge(-1, 0)]),
    "unknown pattern 7": steps(edges=[edge(pattern=7)]),
    "b waits for itself": flow(edges=[edge(1, 1)]),
    "a waits for b, which waits for a": steps(edges=[edge(), edge(1, 0)]),
    "b waits for a twice": steps(edges=[edge(), edge(pattern="PATTERN_POINTWISE")]),
    "neither pipelined": steps(edges=[edge(pipelined=True)]),
    "nor a broadcast": steps(edges=[edge(pattern="PATTERN_BROADCAST")]),
    "12,000,000 tasks": steps(command("a", (1, 6_000_000)), command("b", (1, 6_000_000))),
    "numbers of tasks are 3 and 2": paired(command("a", (0, 1)), command("b", (0, 2))),
    "index 1 where a has 0": paired(command("a", (0, 1)), command("b", (1, 1), (0, 0))),
    "a is a gang": paired(command("a", gang={"size": 2}), command("b", (0, 1))),
    "limit for that is 1,000,000": paired(command("a", (0, 10**6)), command("b", (0, 10**6))),
    "step b: one failure stops a whole gang": steps(
        command("a"), command("b", gang={"size": 2}), max_fails=1
    ),
    "throttle forbids": steps(command("a", (0, 5), throttle=2), strategy="eager"),
    "must be the only one": steps(command("a"), {"name": "b", "calls": {}}),
    "cannot start after other jobs": steps({"calls": {}}, after_any=[1]),
    "has no scheduler": steps({"calls": {}}, strategy="eager"),
    "only the slot of a dataflow": steps(SLOT),
    "`dataflow` is not set": steps(operators("a")),
    'did you mean "vertexwise"': steps(strategy="vertex-wise"),
    'did you mean "legacy"': steps(scheduler="Legacy"),
    "after-any: 0 is not": steps(after_any=[0]),
    "waits for 1,001 jobs": steps(after=[1] * 1000, after_any=[1]),
    "holds operators, and a does not": flow(command("a")),
    "sets throttle": flow(operators("a", throttle=1)),
    "of its own named commit": flow(operators("commit")),
    "slot must have `calls`": flow(dataflow={"slot": {"calls": {}}}),
    "cpus: -1": flow(dataflow={"slot": SLOT | {"resources": {"cpus": -1}}}),
    "slot has no array": flow(dataflow={"slot": SLOT | {"array": {}}}),
    "cannot be a gang": flow(dataflow={"slot": SLOT | {"gang": {"size": 2}}}),
    "cannot have no-requeue": flow(dataflow={"slot": SLOT | {"ending": {"no_requeue": True}}}),
    "cannot have max-fails": flow(max_fails=0),
    "parallelism of a must be from 0 to 32,768": flow(operators("a", -1)),
    "may have 1,015,808 tasks": flow(
        *(operators(f"v{n}") for n in range(31)), dataflow={"max_parallelism": 32_768}
    ),
    "above max_parallelism, 128": flow(dataflow={"min_parallelism": 129}),
    "max_parallelism must be": flow(dataflow={"max_parallelism": -1}),
    "bytes_per_task must be": flow(dataflow={"bytes_per_task": -1}),
    "a has 2 and b has 0": flow(operators("a", 2), operators("b"), edges=[edge(pattern="PATTERN_POINTWISE")]),
    "not a blob's name": flow(dataflow={"blobs": ["../x"]}),
    "upload it as a blob": flow(dataflow={"code": "AAAA" * 11_000}),
    "names no strategy": restarting(),
    "attempts must be": restarting(fixed_delay={"attempts": -1}),
    "delay must be": restarting(fixed_delay={"delay": "-1s"}),
    "interval must be": restarting(failure_rate={"max_failures": 1}),
    "initial must be": restarting(exponential_delay={}),
    "max must be at least": restarting(exponential_delay=EXPONENTIAL | {"max": "0.5s"}),
    "multiplier must be": restarting(exponential_delay=EXPONENTIAL | {"multiplier": "NaN"}),
    "jitter must be": restarting(exponential_delay=EXPONENTIAL | {"jitter": "NaN"}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_bad_spec_is_refused_with_its_cause(message):
    with pytest.raises(InvalidRequest, match=re.escape(message)):
        check(REFUSED[message])


def test_which_schedulers_and_strategies_can_follow_each_kind_of_edge():
    def able(make, **edge_fields):
        found = {scheduler: set() for scheduler in Scheduler}
        for scheduler, strategy in product(Scheduler, ["", *Strategy]):
            try:
                check(make(edges=[edge(**edge_fields)], scheduler=scheduler, strategy=strategy))
            except InvalidRequest as refusal:
                assert "\n" in str(refusal), "it names no way out"
            else:
                found[scheduler].add(strategy or f"own: {strategy_for(scheduler, strategy)}")
        return found

    adaptive = {"own: vertexwise", "vertexwise", "pipelined-region"}
    assert able(steps) == able(flow)
    assert able(flow) == {
        "default": {"own: pipelined-region", "pipelined-region", "lazy-from-sources", "vertexwise"},
        "legacy": {"own: lazy-from-sources", "lazy-from-sources"},
        "adaptive": adaptive,
        "adaptive-batch": adaptive,
    }
    assert able(flow, pipelined=True) == {
        "default": {"own: pipelined-region", "pipelined-region", "eager"},
        "legacy": {"eager"},
        "adaptive": set(),
        "adaptive-batch": set(),
    }


@given(st.sets(st.tuples(st.integers(0, 6), st.integers(0, 6)), max_size=8))
def test_a_cycle_is_found_exactly_when_a_vertex_can_reach_itself(edges):
    reach = set(edges)
    for middle in range(7):
        reach |= {(a, d) for (a, b), (c, d) in product(reach, reach) if b == middle == c}

    cycle = find_cycle(edges)

    assert bool(cycle) == any(a == b for a, b in reach)
    assert all(
        (awaited, waiter) in edges for waiter, awaited in zip(cycle, cycle[1:] + cycle[:1], strict=True)
    )


def test_a_cycle_through_every_step_is_told_briefly():
    count = limits.VERTICES
    ring = [edge((number + 1) % count, number) for number in range(count)]
    with pytest.raises(InvalidRequest, match="which waits for v10, and so on back to v0"):
        check(steps(*(command(f"v{number}") for number in range(count)), edges=ring))
