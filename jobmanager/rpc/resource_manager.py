"""One registration of a resource manager: carries out its requests, and tells it what the core decides."""

from collections.abc import Callable
from functools import partial

import structlog

from jobmanager.core.decisions import Allocated, AskExpired, Decision, Lost, Revoked, StateChanged
from jobmanager.core.objects import Allocation, Application, ApplicationId, Terms
from jobmanager.core.partition import Partition
from jobmanager.core.pools import Node
from jobmanager.core.states import ApplicationState
from jobmanager.rpc import si_messages
from jobmanager.rpc.si_outbox import Outbox
from jobmanager.scheduling.dispatcher import Dispatcher
from jobmanager.scheduling.events import Now
from slotyard.errors import InvalidRequest
from slotyard.wire.checks import check_name
from slotyard.wire.v1 import si_pb2 as pb

log = structlog.get_logger()

_NEW, _RELEASED, _RELEASED_ASKS, _REJECTED_ASKS = range(4)
_REJECTED, _ACCEPTED, _UPDATED = range(3)


class ResourceManager:
    """A request that is wrong is answered or ignored, and raises nothing."""

    def __init__(self, rm_id: str, dispatcher: Dispatcher, uuid_prefix: str) -> None:
        self.id = rm_id
        self.own_cluster = rm_id == dispatcher.cluster_id
        self.allocations = Outbox(pb.AllocationResponse)
        self.applications = Outbox(pb.ApplicationResponse)
        self.nodes = Outbox(pb.NodeResponse)
        self.uuids: dict[Allocation, str] = {}
        """Of the allocations that it knows."""
        self._by_uuid: dict[str, Allocation] = {}
        self._dispatcher = dispatcher
        self._rm = dispatcher.rm
        self._uuid_prefix = "" if self.own_cluster else uuid_prefix
        self._leaving: set[Application] = set()
        """Removed, but for what still runs in them."""

    def close(self) -> None:
        for outbox in (self.allocations, self.applications, self.nodes):
            outbox.close()

    def replay(self, revocations: list[Revoked]) -> None:
        """In the JobManager's own cluster: drops what the last shim waited for, and says what it holds."""
        response = pb.AllocationResponse()
        for application in list(self._rm.home.applications.by_id.values()):
            if not application.submission.job:
                self._release_asks(application, "")
                for allocation in application.allocations.values():
                    si_messages.add_allocation(response, allocation, self._name(allocation))
        self.allocations.put(response)
        for revocation in revocations:
            self._announce(
                revocation.allocation, si_messages.TERMINATIONS[revocation.cause], revocation.message
            )

    def hear(self, decision: Decision, now: Now) -> None:
        match decision:
            case Allocated():
                for allocation in decision.allocations:
                    si_messages.add_allocation(
                        self.allocations.next_item(_NEW), allocation, self._name(allocation)
                    )
            case StateChanged(application, state) if state is not ApplicationState.REJECTED:
                self.applications.next_item(_UPDATED).updated.add(
                    applicationID=application.id,
                    state=state,
                    stateTransitionTimestamp=int(now.wall * 1e9),
                    message=application.message,
                )
            case Revoked():
                self._announce(
                    decision.allocation, si_messages.TERMINATIONS[decision.cause], decision.message
                )
            case Lost():
                self._announce(decision.allocation, pb.STOPPED_BY_RM, decision.message)
                self._released(decision.allocation, confirm=False)
            case AskExpired(ask):
                self.allocations.next_item(_RELEASED_ASKS).releasedAsks.add(
                    partitionName=ask.application.partition,
                    applicationID=ask.application.id,
                    allocationKey=ask.key,
                    terminationType=pb.TIMEOUT,
                    message="the placeholders timed out",
                )

    def update_applications(self, request: pb.ApplicationRequest, now: Now) -> None:
        for new in request.new:
            try:
                self._add_application(new, now)
            except InvalidRequest as error:
                log.info("application_rejected", application=new.applicationID[:256], reason=str(error))
                rejected = self.applications.next_item(_REJECTED).rejected
                rejected.add(applicationID=new.applicationID, reason=str(error))
            else:
                self.applications.next_item(_ACCEPTED).accepted.add(applicationID=new.applicationID)
        for removal in request.remove:
            if application := self._application(removal.partitionName, removal.applicationID):
                self._leaving.add(application)
                self._release_asks(application, "")
                for allocation in list(application.allocations.values()):
                    self._release(allocation, pb.STOPPED_BY_RM, now)
                self._finish_leaving(application)

    def update_allocations(self, request: pb.AllocationRequest, now: Now) -> None:
        for ask in request.asks:
            try:
                self._add_ask(ask)
            except InvalidRequest as error:
                self.allocations.next_item(_REJECTED_ASKS).rejected.add(
                    allocationKey=ask.allocationKey, applicationID=ask.applicationID, reason=str(error)
                )
        for dropped in request.releases.allocationAsksToRelease:
            application = self._application(dropped.partitionName, dropped.applicationID)
            if application and dropped.terminationType != pb.TIMEOUT:
                self._release_asks(application, dropped.allocationKey)
        for release in request.releases.allocationsToRelease:
            for allocation in self._allocations_in(release):
                self._release(allocation, release.terminationType, now)

    def update_nodes(self, request: pb.NodeRequest, now: Now) -> None:
        for info in request.nodes:
            try:
                self._update_node(info)
            except InvalidRequest as error:
                log.warning("node_refused", cluster=self.id, node=info.nodeID[:256], reason=str(error))
                if info.action == pb.NodeInfo.CREATE:
                    self.nodes.next_item(_REJECTED).rejected.add(nodeID=info.nodeID, reason=str(error))

    def _partition(self, name: str) -> Partition:
        partition = self._rm.partitions.get(full_name := si_messages.partition_name(self.id, name))
        if partition is None or partition.cluster != self.id:
            raise InvalidRequest(f"there is no partition {full_name[:256]}")
        return partition

    def _application(self, partition_name: str, application_id: str) -> Application | None:
        partition = self._rm.partitions.get(si_messages.partition_name(self.id, partition_name))
        if partition is None or partition.cluster != self.id:
            return None
        application = partition.applications.by_id.get(ApplicationId(application_id))
        return application if application and not application.submission.job else None

    def _add_application(self, message: pb.AddApplicationRequest, now: Now) -> None:
        partition = self._partition(message.partitionName)
        if self.own_cluster and partition is not self._rm.home:
            raise InvalidRequest(f"the TaskManagers are all in partition {self._rm.home.name}")
        submission = si_messages.submission_from(message, self.own_cluster, now.wall)
        if known := partition.applications.by_id.get(submission.id):
            # A shim that starts again cannot know which of its applications the JobManager has kept.
            if not self.own_cluster or known.user != submission.applicant.user:
                raise InvalidRequest(f"there is already an application {known.id}, of user {known.user}")
            self._leaving.discard(known)
            return
        application = self._rm.add_application(partition, submission)
        if application.ended:
            raise InvalidRequest(application.message)
        self._log(
            "application_placed",
            application,
            state=application.state.value,
            user=application.user,
            requested_queue=submission.applicant.queue,
            dynamic=application.queue.dynamic,
        )

    def _add_ask(self, message: pb.AllocationAsk) -> None:
        application = self._application(message.partitionName, message.applicationID)
        if application is None:
            partition = self._partition(message.partitionName)
            raise InvalidRequest(
                f"partition {partition.name} has no application {message.applicationID[:256]}"
            )
        if application.state is ApplicationState.FAILING or application in self._leaving:
            raise InvalidRequest(f"application {application.id} is ending")
        if message.maxAllocations < 1 or not message.allocationKey:
            raise InvalidRequest("an ask needs an allocationKey, and a maxAllocations of 1 or more")
        terms = si_messages.terms_from(message, si_messages.resources_from(message.resourceAsk), message.tags)
        self._rm.ask(application, message.allocationKey, terms, message.maxAllocations)
        if self.own_cluster:
            pending = {queue.path: dict(queue.pending) for queue in application.queue.lineage}
            self._log("ask_added", application, key=message.allocationKey, pending=pending)

    def _release_asks(self, application: Application, key: str) -> None:
        for ask in [application.asks.get(key)] if key else list(application.asks.values()):
            if ask:
                self._rm.set_count(ask, len(ask.allocations))

    def _allocations_in(self, release: pb.AllocationRelease) -> list[Allocation]:
        if release.UUID:
            return [allocation] if (allocation := self._by_uuid.get(release.UUID)) else []
        application = self._application(release.partitionName, release.applicationID)
        return list(application.allocations.values()) if application else []

    def _release(self, allocation: Allocation, termination: pb.TerminationType.ValueType, now: Now) -> None:
        replaced = termination == pb.PLACEHOLDER_REPLACED
        confirm = termination in (pb.STOPPED_BY_RM, pb.UNKNOWN_TERMINATION_TYPE)
        done = partial(self._released, allocation, confirm)
        if self.own_cluster and self._dispatcher.bindings.get(allocation.id):
            self._dispatcher.home_shim.release(allocation, replaced, done, now)
        else:
            self._rm.release(allocation, replaced)
            done()

    def _released(self, allocation: Allocation, confirm: bool) -> None:
        if confirm:
            self._announce(allocation, pb.STOPPED_BY_RM, "its resource manager released it")
        if uuid := self.uuids.pop(allocation, None):
            del self._by_uuid[uuid]
        self._finish_leaving(allocation.application)

    def _finish_leaving(self, application: Application) -> None:
        if application in self._leaving and not application.allocations:
            self._leaving.remove(application)
            if not application.ended:
                self._rm.remove_application(application)

    def _announce(
        self, allocation: Allocation, termination: pb.TerminationType.ValueType, message: str
    ) -> None:
        if uuid := self.uuids.get(allocation):
            release = si_messages.release_of(allocation, uuid, termination, message)
            self.allocations.next_item(_RELEASED).released.append(release)

    def _name(self, allocation: Allocation, uuid: str = "") -> str:
        self.uuids[allocation] = uuid = uuid or f"{self._uuid_prefix}{allocation.id}"
        self._by_uuid[uuid] = allocation
        return uuid

    def _update_node(self, info: pb.NodeInfo) -> None:
        if self.own_cluster:
            raise InvalidRequest(
                f"the nodes of cluster {self.id} are its TaskManagers; register under another id"
            )
        partitions = (each for each in self._rm.partitions.values() if each.cluster == self.id)
        node = next(filter(None, (each.books.nodes.by_id.get(info.nodeID) for each in partitions)), None)
        if info.action == pb.NodeInfo.CREATE:
            if node:
                raise InvalidRequest(f"there is already a node {node.id}")
            self._create_node(info)
        elif node:
            self._change_node(node, info)

    def _create_node(self, info: pb.NodeInfo) -> None:
        if not info.nodeID:
            raise InvalidRequest("nodeID is empty")
        check_name("nodeID", info.nodeID)
        partition = self._partition(info.attributes.get("si/node-partition", ""))
        capacity = si_messages.resources_from(info.schedulableResource)
        occupied = si_messages.resources_from(info.occupiedResource)
        existing = self._existing_on(info, partition)
        node = self._rm.add_node(partition, info.nodeID, capacity, dict(info.attributes))
        if occupied:
            self._rm.resize_node(node, capacity, occupied)
        for uuid, (application, key, terms) in existing.items():
            self._name(self._rm.adopt(application, key, terms, node), uuid)
        self._rm.set_schedulable(node, True)
        self.nodes.next_item(_ACCEPTED).accepted.add(nodeID=node.id)

    def _existing_on(
        self, info: pb.NodeInfo, partition: Partition
    ) -> dict[str, tuple[Application, str, Terms]]:
        """By UUID. One that is wrong refuses the node, before anything has changed."""
        existing = {}
        for each in info.existingAllocations:
            if each.placeholder and not each.taskGroupName:
                continue
            application = partition.applications.by_id.get(ApplicationId(each.applicationID))
            what = f"existing allocation {each.allocationKey[:256]!r}"
            if not each.UUID or each.UUID in existing or each.UUID in self._by_uuid:
                raise InvalidRequest(f"{what} needs a UUID of its own")
            if each.nodeID != info.nodeID:
                raise InvalidRequest(f"{what} names another node, {each.nodeID[:256]!r}")
            if application is None:
                raise InvalidRequest(
                    f"{what} is of application {each.applicationID[:256]!r}, which is unknown"
                )
            resources = si_messages.resources_from(each.resourcePerAlloc)
            terms = si_messages.terms_from(each, resources, each.allocationTags)
            existing[each.UUID] = (application, each.allocationKey, terms)
        return existing

    def _change_node(self, node: Node, info: pb.NodeInfo) -> None:
        if info.action == pb.NodeInfo.UPDATE:
            capacity, occupied = node.capacity, node.occupied
            if info.HasField("schedulableResource"):
                capacity = si_messages.resources_from(info.schedulableResource)
            if info.HasField("occupiedResource"):
                occupied = si_messages.resources_from(info.occupiedResource)
            self._rm.resize_node(node, capacity, occupied)
        elif info.action == pb.NodeInfo.DECOMISSION:
            self._rm.remove_node(node, f"node {node.id} was decommissioned")
        elif info.action in (pb.NodeInfo.DRAIN_NODE, pb.NodeInfo.DRAIN_TO_SCHEDULABLE):
            self._rm.set_schedulable(node, info.action == pb.NodeInfo.DRAIN_TO_SCHEDULABLE)

    def _log(self, event: str, application: Application, **fields: object) -> None:
        write: Callable[..., object] = log.info if self.own_cluster else log.debug
        write(
            event,
            application=application.id,
            partition=application.partition,
            queue=application.queue.path,
            **fields,
        )
