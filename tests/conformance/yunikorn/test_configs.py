import re

import pytest

from jobmanager.config.loading import load
from slotyard.yaml_nodes import read_text
from tests.conformance.cases import SHARED, absent, as_yaml, yunikorn_cases

FILES = sorted((SHARED / "data" / "queues").glob("*.yaml"))

# So that a file is refused for the case's reason, and not by accident.
WORDS_FOR_REASON = {
    "unknown_key": "unknown key",
    "no_queues": "queues of partition .* is missing",
    "duplicate_partition": "name of partition .* duplicate",
    "duplicate_queue": "name of queue .* duplicate",
    "queue_name": "name of queue",
    "acl": "acl of queue",
    "nodesortpolicy": "nodesortpolicy",
    "quantity": "not a quantity|is empty|passes the limit|must be a single value",
    "root_resources": "resources of queue root",
    "guaranteed_over_max": "above its own maximum",
    "max_over_parent": "resources.max of queue .* above",
    "guaranteed_sum": "are guaranteed .* in all",
    "maxapplications": "maxapplications of queue",
    "limit_name": "limit .* name|applies to nobody",
    "limit_duplicate": "already has a limit",
    "limit_wildcard": r'"\*"',
    "limit_empty": "must be set|all zeros|applies to nobody",
    "limit_over_queue": "above the queue's",
    "limit_over_ancestor": "but limit .* allows",
    "rule": "placement rule",
    "rule_path": "value of placement rule",
    "filter": "filter",
}


def errors_of(loaded):
    return "\n".join(problem.message for problem in loaded.problems if not problem.warning)


@yunikorn_cases("configs.json")
def test_config(case):
    loaded = load(as_yaml(case["config"]))

    assert (loaded.config is not None) == case["valid"], errors_of(loaded)
    if not case["valid"]:
        assert re.search(WORDS_FOR_REASON.get(case.get("reason"), "."), errors_of(loaded))


@(pytest.mark.parametrize("path", FILES, ids=lambda path: path.name) if FILES else absent(SHARED / "data"))
def test_yunikorns_own_file(path):
    loaded = load(read_text(path))

    assert (loaded.config is None) == path.name.startswith("invalid_"), errors_of(loaded)
