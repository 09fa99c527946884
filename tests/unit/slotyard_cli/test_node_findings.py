"""What `slotyard doctor` makes of each state of a node."""

from jobmanager.rpc.views import NODE_STATES
from slotyard.wire.v1 import jobs_pb2 as pb
from slotyard_cli.checkup.findings import Level
from slotyard_cli.checkup.listing import check_states


def test_only_a_state_that_nobody_intended_is_an_error():
    findings = check_states([pb.Node(name=state, state=state) for state in NODE_STATES])
    assert [each.nodes[0] for each in findings if each.level is Level.ERROR] == ["SET_ASIDE", "DISCONNECTED"]
