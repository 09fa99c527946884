from slotyard.runner.streaming.groups import default_key_groups, owned_groups, owner, share_of
from slotyard.runner.streaming.watermarks import Valve
from tests.conformance.cases import flink_cases


@flink_cases("watermarks")
def test_watermarks(case):
    valve, emitted = Valve(case["input"]["channels"]), []

    for channel, event in case["input"]["events"]:
        if isinstance(event, str):
            signals = valve.set_idle(channel, event == "idle")
        else:
            signals = valve.advance(channel, event)
        emitted.append([["active", "idle"][each] if isinstance(each, bool) else each for each in signals])

    assert emitted == case["expected"]["emitted"]


@flink_cases("key_group_ranges")
def test_key_group_ranges(case):
    count, parallelism = case["input"]["max_parallelism"], case["input"]["parallelism"]

    ranges = [owned_groups(index, parallelism, count) for index in range(parallelism)]

    assert [[each[0], each[-1]] for each in ranges] == case["expected"]["ranges"]
    assert all(owner(group, parallelism, count) == at for at, each in enumerate(ranges) for group in each)


@flink_cases("default_max_parallelism")
def test_default_max_parallelism(case):
    assert list(map(default_key_groups, case["input"]["parallelisms"])) == case["expected"]["values"]


@flink_cases("list_state_rescale")
def test_list_state_rescale(case):
    old, parallelism = case["input"]["old"], case["input"]["parallelism"]

    assert [share_of(old, index, parallelism) for index in range(parallelism)] == case["expected"]["new"]
