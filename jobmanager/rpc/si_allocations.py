"""The allocations that a resource manager knows of, under the UUIDs by which it knows them."""

from typing import Final

from jobmanager.core.objects import Allocation
from jobmanager.rpc import si_messages
from jobmanager.rpc.si_outbox import Outbox
from slotyard.wire.v1 import si_pb2 as pb

NEW: Final = pb.AllocationResponse.NEW_FIELD_NUMBER
RELEASED: Final = pb.AllocationResponse.RELEASED_FIELD_NUMBER


class KnownAllocations:
    def __init__(self, outbox: Outbox[pb.AllocationResponse], uuid_prefix: str) -> None:
        self.uuids: dict[Allocation, str] = {}
        self.by_uuid: dict[str, Allocation] = {}
        self._outbox = outbox
        self._uuid_prefix = uuid_prefix

    def add(self, allocation: Allocation, uuid: str = "") -> str:
        """A recovered allocation brings its UUID, which may be any text."""
        uuid = uuid or f"{self._uuid_prefix}{allocation.id}"
        while uuid in self.by_uuid:
            uuid += "+"
        self.uuids[allocation], self.by_uuid[uuid] = uuid, allocation
        return uuid

    def announce_new(self, allocation: Allocation) -> None:
        si_messages.add_allocation(self._outbox.next_item(NEW), allocation, self.add(allocation))

    def announce_release(self, allocation: Allocation, kind: si_messages.Termination, message: str) -> None:
        if uuid := self.uuids.get(allocation):
            self._outbox.next_item(RELEASED).released.add(
                partitionName=allocation.application.partition,
                applicationID=allocation.application.id,
                UUID=uuid,
                terminationType=kind,
                message=message,
                allocationKey=allocation.ask.key,
            )

    def forget(self, allocation: Allocation, message: str = "") -> None:
        """With a message, the resource manager is told that the allocation has gone."""
        if message:
            self.announce_release(allocation, pb.STOPPED_BY_RM, message)
        if uuid := self.uuids.pop(allocation, None):
            del self.by_uuid[uuid]
