"""Finds what an id on the command line names: a job, or an application."""

import re
from contextlib import suppress

from slotyard.client import Client, Job, session_of
from slotyard.errors import InvalidRequest, NotFound
from slotyard.status import ApplicationStatus, Explanation, application_from_wire
from slotyard.wire.v1 import queues_pb2 as pb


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
    application = Application(client, id)
    with suppress(NotFound):
        application.status()
        return application
    if task := re.fullmatch(r"([0-9]+)_[0-9]+", id):
        raise InvalidRequest(f"{id} is not a job's id; to see each task, write: slotyard tasks {task[1]}")
    raise no_job or NotFound(f"there is no job or application {id[:140]!r}; `slotyard apps` lists them")
