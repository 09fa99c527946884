from jobmanager.config.loading import load
from jobmanager.core.placement import Applicant, Rejection, place
from tests.conformance.cases import as_yaml, cases
from tests.unit.jobmanager.queue_files import placeable


@cases("placement.json")
def test_placement(case):
    partition = load(as_yaml(case["config"])).config.partitions[0]
    asked = case["application"]
    applicant = Applicant(asked["user"], tuple(asked["groups"]), asked["queue"], asked["tags"])

    found = place(applicant, partition.rules, placeable(partition.root))

    assert ({"rejected": True} if isinstance(found, Rejection) else {"queue": found}) == case["expect"], found
