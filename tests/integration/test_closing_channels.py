"""A client closes its channels when the leader changes, whatever calls are in flight."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from slotyard.wire.access import read_access
from slotyard.wire.channels import open_channel


def answers(health):
    found = []
    with suppress(grpc.RpcError, ValueError):
        while True:
            found.append(health.Check(health_pb2.HealthCheckRequest(), timeout=30))
    return found


@pytest.mark.slow
def test_a_call_that_is_cut_short_fails_or_has_its_answer(shared):
    access, delays, found = read_access(shared.access), random.Random(1), []
    with ThreadPoolExecutor(4) as pool:
        for _ in range(500):
            with open_channel(access) as channel:
                health = health_pb2_grpc.HealthStub(channel)
                calls = [pool.submit(answers, health) for _ in range(4)]
                time.sleep(delays.uniform(0, 0.01))
            found += [answer for call in calls for answer in call.result()]

    assert found and None not in found
