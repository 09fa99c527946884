"""Every case that no other file runs shows here, so that none passes unseen."""

import pytest

from tests.conformance.cases import flink_cases

RUN = {"wiring", "regions", "slot_sharing", "schedule", "batch_parallelism", "failover", "restart"}
STREAMING = {
    "adaptive_parallelism",
    "checkpoint_plan",
    "default_max_parallelism",
    "key_group_ranges",
    "list_state_rescale",
    "watermarks",
}


@flink_cases(besides=RUN)
def test_kind_is_known(case):
    assert case["kind"] in STREAMING, "no test runs cases of this kind"
    pytest.skip("Slotyard has no streaming dataflows")
