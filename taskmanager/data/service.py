"""The Data service: feeds the channels that other nodes open here."""

from collections.abc import AsyncIterator

import grpc

from slotyard.daemon import first_to_end
from slotyard.runner.exchange.messages import Delivery
from slotyard.wire.v1 import data_pb2 as pb
from slotyard.wire.v1 import data_pb2_grpc
from taskmanager.data.batches import Pile, deliveries_to_wire, requests_from_wire, weight
from taskmanager.data.switch import Downstream, Switch


class DataService(data_pb2_grpc.DataServicer):
    def __init__(self, switch: Switch) -> None:
        self._switch = switch

    async def Exchange(  # type: ignore[override]
        self,
        requests: AsyncIterator[pb.ChannelRequests],
        context: "grpc.aio.ServicerContext[pb.ChannelRequests, pb.ChannelDeliveries]",
    ) -> None:
        node = self._switch.node
        if (await anext(requests, pb.ChannelRequests())).node != node:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"node {node} answers there")
        pile: Pile[Delivery] = Pile()
        reads = Downstream(self._switch, lambda delivery: pile.put(delivery, weight(delivery)))

        async def receive() -> None:
            async for batch in requests:
                for job, request in requests_from_wire(batch, node):
                    reads.receive(job, request)

        async def send() -> None:
            while True:
                await context.write(deliveries_to_wire(await pile.take()))

        try:
            await context.write(pb.ChannelDeliveries())
            await first_to_end(receive(), send())
        except ValueError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except grpc.aio.InternalError:
            pass  # The other node went away during a write.
        finally:
            reads.close()
