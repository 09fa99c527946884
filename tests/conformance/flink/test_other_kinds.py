"""Every case that no other file runs fails here, so that none passes unseen."""

import json

from tests.conformance.cases import SHARED
from tests.support import require

RUN = {
    *("wiring", "regions", "slot_sharing", "schedule", "batch_parallelism", "failover", "restart"),
    *("adaptive_parallelism", "checkpoint_plan", "default_max_parallelism", "key_group_ranges"),
    *("list_state_rescale", "watermarks"),
}


def test_every_kind_of_case_is_run():
    path = SHARED / "cases" / "flink.json"
    require(path.exists(), str(path))
    assert {case["kind"] for case in json.loads(path.read_text(encoding="utf-8"))["cases"]} <= RUN
