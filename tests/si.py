"""Builds the scheduler interface's messages. Amounts are plain numbers by name."""

from slotyard.wire.v1 import si_pb2 as si

REQUIRED_NODE = "yunikorn.apache.org/requiredNode"


def resource(**amounts):
    return si.Resource(resources={name: si.Quantity(value=amount) for name, amount in amounts.items()})


def amounts(message):
    return {name: quantity.value for name, quantity in message.resources.items()}


def node(name="n1", cpus=4, action="CREATE", **fields):
    capacity = {} if cpus is None else {"schedulableResource": resource(vcore=cpus * 1000)}
    return si.NodeInfo(**{"nodeID": name, "action": action, **capacity, **fields})


def application(name="app", queue="", user="ann", **fields):
    ugi = si.UserGroupInformation(user=user)
    return si.AddApplicationRequest(**{"applicationID": name, "queueName": queue, "ugi": ugi, **fields})


def ask(key="k", app="app", cpus=1, count=1, **fields):
    size = {"resourceAsk": resource(vcore=cpus * 1000), "maxAllocations": count}
    return si.AllocationAsk(**{"allocationKey": key, "applicationID": app, **size, **fields})


def existing(uuid, on="n1", app="app", cpus=1, **fields):
    size = {"resourcePerAlloc": resource(vcore=cpus * 1000), "allocationKey": f"key-{uuid}"}
    return si.Allocation(**{"UUID": uuid, "nodeID": on, "applicationID": app, **size, **fields})


def release(uuid="", app="app", kind="STOPPED_BY_RM", **fields):
    return si.AllocationRelease(UUID=uuid, applicationID=app, terminationType=kind, **fields)


def withdrawal(key="", app="app", kind="STOPPED_BY_RM", **fields):
    return si.AllocationAskRelease(allocationKey=key, applicationID=app, terminationType=kind, **fields)


def removal(app="app", **fields):
    return si.RemoveApplicationRequest(applicationID=app, **fields)


def request_for(rm_id, *items):
    """The one request that carries these items."""

    def of(kind):
        return [each for each in items if isinstance(each, kind)]

    if nodes := of(si.NodeInfo):
        return si.NodeRequest(rmID=rm_id, nodes=nodes)
    new, remove = of(si.AddApplicationRequest), of(si.RemoveApplicationRequest)
    if new or remove:
        return si.ApplicationRequest(rmID=rm_id, new=new, remove=remove)
    releases = si.AllocationReleasesRequest(
        allocationsToRelease=of(si.AllocationRelease), allocationAsksToRelease=of(si.AllocationAskRelease)
    )
    return si.AllocationRequest(rmID=rm_id, asks=of(si.AllocationAsk), releases=releases)
