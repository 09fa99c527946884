"""The public API as grpcurl sees it, with no proto file, in plaintext and over TLS."""

import base64
import hashlib
import io
import json
import subprocess
import tarfile

import pytest
from grpc import StatusCode

from slotyard.wire.access import read_access
from tests.cluster import Cluster
from tests.network import start_with_tls
from tests.support import require_program


class Grpcurl:
    def __init__(self, cluster, directory):
        self._access = read_access(cluster.access)
        self._command = [require_program("grpcurl"), "-max-time", "60"]
        if self._access.ca:
            (directory / "ca.pem").write_text(self._access.ca)
            self._command += ["-cacert", directory / "ca.pem", "-authority", "slotyard-jobmanager"]
        else:
            self._command += ["-plaintext"]

    def run(self, *arguments, requests=None, token=None):
        header = ["-H", f"authorization: Bearer {token or self._access.token}"]
        data = [] if requests is None else ["-d", "@"]
        command = [*self._command, *header, *data, self._access.address, *arguments]
        text = "\n".join(map(json.dumps, requests or []))
        return subprocess.run(command, input=text, capture_output=True, text=True)

    def stream(self, method, *requests):
        done = self.run(method, requests=requests)
        assert done.returncode == 0, done.stderr
        # Each message ends with a brace at the start of a line.
        return json.loads("[" + done.stdout.replace("}\n{", "},{") + "]")

    def jobs(self, method, **request):
        (response,) = self.stream(f"slotyard.v1.Jobs/{method}", request)
        return response

    def logs(self, **request):
        pages = self.stream("slotyard.v1.Jobs/ReadLogs", request)
        chunks = [chunk for page in pages for chunk in page.get("chunks", [])]
        return b"".join(base64.b64decode(chunk.get("data", "")) for chunk in chunks).decode()


@pytest.fixture(scope="module")
def tls_cluster(tmp_path_factory):
    running = Cluster(tmp_path_factory.mktemp("tls"))
    try:
        start_with_tls(running).start_taskmanager("node1", "--slots", 2)
        yield running
    finally:
        running.close()


@pytest.fixture(params=["shared", "tls_cluster"], ids=["plaintext", "tls"])
def api(request, tmp_path):
    return Grpcurl(request.getfixturevalue(request.param), tmp_path)


def spec(*argv, **vertex):
    return {"vertices": [{"command": {"argv": argv}, **vertex}]}


def test_reflection_and_health(api):
    assert {"slotyard.v1.Jobs", "slotyard.v1.Blobs"} <= set(api.run("list").stdout.split())
    assert "rpc SubmitJob" in api.run("describe", "slotyard.v1.Jobs").stdout
    assert "google.protobuf.Duration time_limit" in api.run("describe", "slotyard.v1.Ending").stdout
    for service in ("", "slotyard.v1.Jobs", "slotyard.v1.Blobs"):
        assert api.stream("grpc.health.v1.Health/Check", {"service": service}) == [{"status": "SERVING"}]


def test_submit_wait_and_read_logs(api):
    array = {"entries": ["red", "green", "blue"]}
    job = api.jobs("SubmitJob", spec=spec("echo", "{index}", "{entry}", array=array))["id"]

    status = api.jobs("WaitJob", id=job)
    assert (status["state"], status["tasks"]) == ("JOB_STATE_FINISHED", {"FINISHED": "3"})
    assert api.logs(id=job) == "0 red\n1 green\n2 blue\n"
    assert api.logs(id=job, task={"index": 1}) == "1 green\n"
    assert [task["entry"] for task in api.jobs("ListTasks", id=job)["tasks"]] == array["entries"]
    assert api.stream("slotyard.v1.Jobs/WatchJob", {"id": job})[-1] == status


def test_failed_job_is_an_answer_and_not_an_error(api):
    job = api.jobs("SubmitJob", spec=spec("sh", "-c", "echo broken >&2; exit 3"))["id"]

    status = api.jobs("WaitJob", id=job)
    assert status["state"] == "JOB_STATE_FAILED"
    assert [(group["reason"], group["stderr"].strip()) for group in status["failures"]] == [
        ("exit-code", "broken")
    ]


def test_key_makes_submitting_again_harmless_and_cancel_ends_the_job(api, tmp_path):
    keyed = spec("sleep", "600") | {"key": str(tmp_path)}
    job = api.jobs("SubmitJob", spec=keyed)["id"]

    assert api.jobs("SubmitJob", spec=keyed) == {"id": job, "existing": True}
    api.jobs("CancelJob", id=job)
    assert api.jobs("WaitJob", id=job)["state"] == "JOB_STATE_CANCELED"


def test_job_runs_in_an_uploaded_directory(api):
    archive, member = io.BytesIO(), tarfile.TarInfo("note.txt")
    member.size = 8
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        tar.addfile(member, io.BytesIO(b"shipped\n"))
    data = archive.getvalue()
    chunks = [{"data": base64.b64encode(part).decode()} for part in (data[:50], data[50:])]

    (blob,) = api.stream("slotyard.v1.Blobs/PutBlob", *chunks)
    assert blob == {"name": hashlib.sha256(data).hexdigest()}
    assert [base64.b64decode(each["data"]) for each in api.stream("slotyard.v1.Blobs/GetBlob", blob)] == [
        data
    ]
    job = api.jobs("SubmitJob", spec=spec("cat", "note.txt", surroundings={"upload": blob["name"]}))["id"]
    assert api.logs(id=job, follow=True) == "shipped\n"


REFUSALS = [
    ("Jobs/SubmitJob", {}, StatusCode.INVALID_ARGUMENT),
    ("Jobs/SubmitJob", {"spec": spec()}, StatusCode.INVALID_ARGUMENT),
    ("Jobs/SubmitJob", {"spec": spec("true", resources={"cpus": -1})}, StatusCode.INVALID_ARGUMENT),
    ("Jobs/SubmitJob", {"spec": spec("true", resources={"cpus": 64})}, StatusCode.FAILED_PRECONDITION),
    ("Jobs/SubmitJob", {"spec": spec("true", surroundings={"upload": "0" * 64})}, StatusCode.NOT_FOUND),
    ("Blobs/GetBlob", {"name": "0" * 64}, StatusCode.NOT_FOUND),
    ("Blobs/GetBlob", {"name": "../access.json"}, StatusCode.INVALID_ARGUMENT),
    *(
        (f"Jobs/{method}", {"id": 10**9}, StatusCode.NOT_FOUND)
        for method in [
            "GetJob",
            "WaitJob",
            "WatchJob",
            "ListTasks",
            "CancelJob",
            "RetryJob",
            "ExplainJob",
            "ReadLogs",
        ]
    ),
]


def test_status_codes(api):
    for method, request, code in REFUSALS:
        done = api.run(f"slotyard.v1.{method}", requests=[request])
        assert done.returncode == 64 + code.value[0], (method, request, done.stderr)


def test_wrong_token_is_told_what_to_send(api):
    done = api.run("list", token="wrong")

    assert done.returncode != 0
    assert "Unauthenticated" in done.stderr and "authorization: Bearer TOKEN" in done.stderr
