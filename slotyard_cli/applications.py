"""Finds what an id on the command line names: a job, an application, or a pod that stands for one."""

import re
from contextlib import suppress

from slotyard.client import Client, Job, session_of
from slotyard.errors import InvalidRequest, NotFound
from slotyard.manifests.names import ambiguous
from slotyard.status import ApplicationStatus, Explanation, application_from_wire
from slotyard.wire.v1 import queues_pb2 as pb
from slotyard_cli.pod_names import Match, latest_job, matches


class Application:
    """Answers the two questions that a `Job` does."""

    def __init__(self, client: Client, id: str) -> None:
        self._session = session_of(client)
        self._request = pb.GetApplicationRequest(id=id)

    def status(self) -> ApplicationStatus:
        return application_from_wire(self._session.call(self._session.queues.GetApplication, self._request))

    def why(self) -> Explanation:
        answer = self._session.call(self._session.queues.ExplainApplication, self._request)
        return Explanation(answer.reason, answer.message)


def find(client: Client, id: str) -> Job | Application:
    """A number is a job if there is one. Shims may give their applications any id, numbers too."""
    no_job = None
    if re.fullmatch(r"[0-9]{1,18}", id):
        try:
            return client.job(int(id))
        except NotFound as error:
            no_job = error
    if application := _application(client, id):
        return application
    if found := matches(client, id):
        return _owner(client, id, found)
    if task := re.fullmatch(r"([0-9]+)_[0-9]+", id):
        raise InvalidRequest(f"{id} is not a job's id; to see each task, write: slotyard tasks {task[1]}")
    raise no_job or NotFound(
        f"there is no job or application {id[:140]!r}, and no pod or Deployment of that name\n"
        "`slotyard apps` and `slotyard pods` list them"
    )


def find_job(client: Client, id: str) -> Job:
    """A name stands for its pod's latest job."""
    if re.fullmatch(r"[0-9]{1,18}", id):
        return client.job(int(id))
    if found := matches(client, id):
        return client.job(latest_job(id, found))
    raise NotFound(
        f"there is no job, pod or Deployment {id[:140]!r}\n`slotyard jobs` and `slotyard pods` list them"
    )


def _application(client: Client, id: str) -> Application | None:
    application = Application(client, id)
    with suppress(NotFound):
        application.status()
        return application
    return None


def _owner(client: Client, id: str, found: list[Match]) -> Job | Application:
    if len({match.application for match in found}) > 1:
        raise ambiguous(id, [match.name for match in found])
    # An application that has ended is forgotten at a restart, and its jobs are not.
    return _application(client, found[0].application) or client.job(latest_job(id, found))
