"""Finds the application or the job that the name of a pod or a Deployment stands for."""

from typing import NamedTuple

from slotyard.client import Client, session_of
from slotyard.errors import NotFound
from slotyard.manifests.names import ambiguous, full_name_of_pod, spellings
from slotyard.wire.v1 import shim_pb2 as pb
from slotyard_cli.terminal import say


class Match(NamedTuple):
    name: str
    """As NAMESPACE/KIND/NAME."""
    application: str
    pods: list[pb.PodStatus]


def matches(client: Client, written: str) -> list[Match]:
    """The manifests and pods of that name or, if there are none, the manifests of that application."""
    session, lowered = session_of(client), written.lower()
    named, members = [], []
    for manifest in session.stream(session.manifests.ListManifests, pb.ListManifestsRequest()):
        whole = Match(manifest.name, manifest.application, list(manifest.pods))
        if lowered in spellings(manifest.name):
            named.append(whole)
            continue
        if manifest.application == written:
            members.append(whole)
        for pod in manifest.pods:
            if lowered in spellings(name := full_name_of_pod(pod.name)):
                named.append(Match(name, manifest.application, [pod]))
    return named or members


def latest_job(written: str, found: list[Match]) -> int:
    pods = [pod for match in found for pod in match.pods]
    if len(pods) > 1:
        raise ambiguous(written, [_with_job(pod) for pod in pods])
    if not pods or not pods[0].containers:
        raise NotFound(f"no container of {found[0].name} has run; `slotyard pods` shows its state")
    latest, *others = sorted(pods[0].containers, key=lambda run: -run.job)
    if others:
        rest = ", ".join(f"{run.container} is job {run.job}" for run in others)
        say(f"this is container {latest.container}, job {latest.job}; {rest}")
    return latest.job


def _with_job(pod: pb.PodStatus) -> str:
    job = max((run.job for run in pod.containers), default=0)
    return f"{pod.name} (job {job})" if job else pod.name
