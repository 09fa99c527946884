"""What two processes of different releases say to each other: which of them to upgrade."""

import grpc

from slotyard import __version__
from slotyard.digits import number_in
from slotyard.wire import PROTOCOL
from slotyard.wire.channels import PROTOCOL_KEY, trailer


def protocol_mismatch(details: grpc.HandlerCallDetails, caller: str, callee: str) -> str:
    """Why a daemon's call is refused, or nothing. Clients of the public services name no protocol."""
    theirs = trailer(details.invocation_metadata, PROTOCOL_KEY)
    if theirs is None or theirs == str(PROTOCOL):
        return ""
    newer = (number := number_in(theirs)) is None or number > PROTOCOL
    older = f"{callee} (Slotyard {__version__})" if newer else caller
    return f"{caller} speaks protocol {theirs[:20]} and {callee} {PROTOCOL}; upgrade {older}"
