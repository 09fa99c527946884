"""Slotyard: run commands, Python functions and dataflows on a shared cluster.

The names in `__all__` are the public API. Every submodule is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from slotyard.async_client import AsyncClient, AsyncJob
    from slotyard.calls.executor import Executor
    from slotyard.client import Client, Job
    from slotyard.command import Command
    from slotyard.errors import (
        CallFailed,
        ClusterUnavailable,
        InvalidRequest,
        JobFailed,
        NotFound,
        PermissionDenied,
        Refused,
        SlotyardError,
        WaitTimeout,
    )
    from slotyard.flow.connectors import KafkaRecord, Sink, Source
    from slotyard.flow.flow import Flow
    from slotyard.flow.keyed import KeyedStream
    from slotyard.flow.restarts import ExponentialDelay, FailureRate, FixedDelay
    from slotyard.flow.streams import Stream
    from slotyard.job_file import JobFile
    from slotyard.local_cluster import LocalCluster
    from slotyard.runner.stateful.process import KeyContext
    from slotyard.status import ApplicationStatus, JobStatus, NodeStatus, QueueStatus, TaskStatus

__version__ = "0.1.0"

__all__ = [
    "ApplicationStatus",
    "AsyncClient",
    "AsyncJob",
    "CallFailed",
    "Client",
    "ClusterUnavailable",
    "Command",
    "Executor",
    "ExponentialDelay",
    "FailureRate",
    "FixedDelay",
    "Flow",
    "InvalidRequest",
    "Job",
    "JobFailed",
    "JobFile",
    "JobStatus",
    "KafkaRecord",
    "KeyContext",
    "KeyedStream",
    "LocalCluster",
    "NodeStatus",
    "NotFound",
    "PermissionDenied",
    "QueueStatus",
    "Refused",
    "Sink",
    "SlotyardError",
    "Source",
    "Stream",
    "TaskStatus",
    "WaitTimeout",
]

# Imported on demand, so that a runner or a keeper, which needs none of them, does not load gRPC.
_MODULES = {
    "ApplicationStatus": "status",
    "AsyncClient": "async_client",
    "AsyncJob": "async_client",
    "Client": "client",
    "Command": "command",
    "Executor": "calls.executor",
    "ExponentialDelay": "flow.restarts",
    "FailureRate": "flow.restarts",
    "FixedDelay": "flow.restarts",
    "Flow": "flow.flow",
    "Job": "client",
    "JobFile": "job_file",
    "JobStatus": "status",
    "KafkaRecord": "flow.connectors",
    "KeyContext": "runner.stateful.process",
    "KeyedStream": "flow.keyed",
    "LocalCluster": "local_cluster",
    "NodeStatus": "status",
    "QueueStatus": "status",
    "Sink": "flow.connectors",
    "Source": "flow.connectors",
    "Stream": "flow.streams",
    "TaskStatus": "status",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'slotyard' has no attribute {name!r}")
        return getattr(import_module(f"slotyard.{_MODULES.get(name, 'errors')}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
