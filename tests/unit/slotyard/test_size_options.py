"""What is refused among GPUs, multipliers, memory maxima and resizes, before any cluster is asked."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slotyard import Command, InvalidRequest
from slotyard.resizing import resize_request
from slotyard.sizes import parse_gpus
from slotyard.wire.checks import check_size
from slotyard.wire.v1 import jobs_pb2 as pb


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpus": 1.5}, "ask for 1 or 2"),
        ({"gpus": 0.0004}, "write 0.001"),
        ({"gpus": 1 / 3}, "write 0.333"),
        ({"gpus": "nan"}, "between 0 and"),
        ({"gpus": "a100:2"}, "not a number of GPUs"),
        ({"gpu_type": "a100"}, "add --gpus"),
        ({"gpus": 1, "gpu_type": "a 100"}, "as in a100"),
        ({"memory_max": "1Gi"}, "add --memory"),
        ({"memory": "2Gi", "memory_max": "1Gi"}, "at least memory, 2Gi"),
        ({"multiplier": 0}, "from 1 to 1,000"),
        ({"multiplier": "inf"}, "from 1 to 1,000"),
        *(({"resources": {name: 1}}, "--gpus") for name in ("gpu", "GPUs", "nvidia.com/gpu")),
    ],
)
def test_bad_option_is_refused_with_the_way_out(options, message):
    with pytest.raises(InvalidRequest, match=message):
        Command(["true"], **options)


@given(st.integers(0, 1000) | st.integers(1, 1024).map(lambda whole: whole * 1000))
def test_gpus_are_read_exactly(thousandths):
    assert parse_gpus(str(thousandths / 1000), "gpus") == thousandths


@pytest.mark.parametrize(
    "size",
    [
        {"cpus": 0},
        {"cpus": float("nan")},
        {"memory": -1},
        {"factor": 0},
        {"factor": float("inf")},
        {"factor": 2, "memory": 0},
    ],
)
def test_bad_size_is_refused(size):
    with pytest.raises(InvalidRequest, match=next(iter(size))):
        check_size(pb.Size(**size))


def test_resize_sets_only_what_is_given_and_needs_something():
    assert resize_request(None, 0, None, None, None) == pb.ResizeJobRequest(size=pb.Size(memory=0))
    assert resize_request(None, None, None, 3, None) == pb.ResizeJobRequest(parallelism=3)
    with pytest.raises(InvalidRequest, match="something to change"):
        resize_request(None, None, None, None, None)
    with pytest.raises(InvalidRequest, match="parallelism"):
        resize_request(None, None, None, 0, None)
