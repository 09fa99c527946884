"""Which roles may make each call. A call that is not listed is refused to everyone.

Where a row says `own`, the service also asks `Rights` or `NodeNames` about the job, manifest or node meant.
"""

import re
from collections.abc import Mapping
from typing import Final

from jobmanager.access.callers import Caller, Role

ADMINS: Final = frozenset({Role.ADMIN})
PEOPLE: Final = ADMINS | {Role.USER}
NODES: Final = ADMINS | {Role.NODE}
SHIMS: Final = ADMINS | {Role.SHIM}
ALL: Final = frozenset(Role)

_BY_SERVICE: Final[Mapping[str, Mapping[str, frozenset[Role]]]] = {
    "slotyard.v1.Jobs": {
        "SubmitJob": PEOPLE,
        "GetJob": PEOPLE,
        "WaitJob": PEOPLE,
        "WatchJob": PEOPLE,
        "ListJobs": PEOPLE,
        "ListTasks": PEOPLE,
        "ExplainJob": PEOPLE,
        "ListNodes": ALL,
        "CancelJob": PEOPLE,  # own
        "HoldJob": PEOPLE,  # own
        "ReleaseJob": PEOPLE,  # own
        "DrainNode": ADMINS,
        "ResumeNode": ADMINS,
        "RetryJob": PEOPLE,  # own
        "ResizeJob": PEOPLE,  # own
        "SavepointJob": PEOPLE,  # own
        "ReadLogs": PEOPLE,  # own
        "ListCollected": PEOPLE,  # own
    },
    "slotyard.v1.Calls": {
        "Exchange": PEOPLE,  # own
        "CancelCalls": PEOPLE,  # own
    },
    "slotyard.v1.Terminals": {
        "OpenTerminal": PEOPLE,  # own
        "ServeTerminal": NODES,  # own
    },
    "slotyard.v1.Blobs": {
        "PutBlob": PEOPLE | NODES,  # own
        "GetBlob": PEOPLE | NODES,  # own
        "DeleteBlob": PEOPLE,  # own
    },
    "slotyard.v1.Queues": {
        "ListQueues": PEOPLE | SHIMS,
        "ListApplications": PEOPLE | SHIMS,
        "GetApplication": PEOPLE | SHIMS,
        "ExplainApplication": PEOPLE | SHIMS,
        "GetConfig": PEOPLE,
        "ApplyConfig": ADMINS,
    },
    "slotyard.v1.Manifests": {
        "ApplyManifests": PEOPLE,  # own
        "DeleteManifests": PEOPLE,  # own
        "ListManifests": PEOPLE,
        "GetShim": PEOPLE | SHIMS,
    },
    "slotyard.v1.Resizes": {
        "ResizeApplication": PEOPLE | SHIMS,  # own
        "WatchResizes": SHIMS,
        "ConfirmResizes": SHIMS,
    },
    "slotyard.v1.Providers": {
        "ListPools": PEOPLE,
        "StopWorkers": ADMINS,
    },
    "slotyard.v1.Tokens": {
        "WhoAmI": ALL,
        "OpenDashboard": PEOPLE,
        "CreateToken": ADMINS,
        "RevokeTokens": ADMINS,
        "ListTokens": ADMINS,
        "RotateTokens": ADMINS,
        "ListAudit": ADMINS,
    },
    "slotyard.v1.Accounting": {
        "ListUsage": PEOPLE,
    },
    "slotyard.v1.Backups": {
        "TakeBackup": ADMINS,
    },
    "slotyard.v1.TaskManagers": {
        "RegisterTaskManager": NODES,  # own
        "Control": NODES,  # own
        "DeliverLogs": NODES,  # own
    },
    "slotyard.v1.Shim": {
        "WatchManifests": SHIMS,
        "Bind": SHIMS,
        "WaitRun": SHIMS,
        "ListBindings": SHIMS,
        "ReportPods": SHIMS,
        "ReportResize": SHIMS,
    },
    "slotyard.v1.Allocations": {
        "RecordAllocations": SHIMS,
        "ExplainAsks": SHIMS,
    },
    "si.v1.Scheduler": {
        "RegisterResourceManager": SHIMS,
        "UpdateAllocation": SHIMS,
        "UpdateApplication": SHIMS,
        "UpdateNode": SHIMS,
    },
    "grpc.reflection.v1alpha.ServerReflection": {
        "ServerReflectionInfo": ALL,
    },
}

PERMISSIONS: Final[Mapping[str, frozenset[Role]]] = {
    f"/{service}/{method}": roles for service, rows in _BY_SERVICE.items() for method, roles in rows.items()
}


def why_denied(caller: Caller, method: str) -> str:
    """Empty if the caller's role may make the call."""
    if caller.role in (allowed := PERMISSIONS.get(method, frozenset())):
        return ""
    roles = " or ".join(sorted(allowed))
    way_out = f"that needs an access file with the role {roles}" if roles else "nobody may"
    act = re.sub(r"\B(?=[A-Z])", " ", method.rpartition("/")[2]).lower()
    return f'the token of "{caller.user}" has the role {caller.role}, which may not {act}\n{way_out}'
