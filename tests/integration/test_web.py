"""The dashboard's port, as scripts and Prometheus use it: routes, permissions and bad requests."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from urllib.parse import quote, urlsplit

import pytest
from prometheus_client.parser import text_string_to_metric_families

from jobmanager.access.tickets import TICKET_SECONDS, Tickets
from jobmanager.web.history import POINTS, Track
from jobmanager.web.routes import ROUTES
from jobmanager.web.server import CONNECTIONS
from slotyard import Command, Flow, JobFailed, Refused
from slotyard.wire.access import read_access
from tests.integration.people import ML, people  # noqa: F401
from tests.integration.test_full_journal import fill, filler  # noqa: F401
from tests.standbys import Standbys
from tests.support import until
from tests.web import fetch

MANAGERS = {"ada", "lena", "boss"}
PEOPLE = MANAGERS | {"bob"}
ALLOWED = {
    "/api/v1/jobs": PEOPLE,
    "/api/v1/jobs/{job}": PEOPLE,
    "/api/v1/nodes": PEOPLE | {"kube", "rack1"},
    "/api/v1/queues": PEOPLE | {"kube"},
    "/api/v1/apps": PEOPLE | {"kube"},
    "/metrics": PEOPLE | {"kube"},
    "/ui/visitor": PEOPLE,
    "/ui/cluster": PEOPLE,
    "/ui/jobs": PEOPLE,
    "/ui/jobs/{job}": PEOPLE,
    "/ui/jobs/{job}/logs": MANAGERS,
    "/ui/jobs/{job}/cancel": MANAGERS,
    "/ui/jobs/{job}/resize": MANAGERS,
    "/ui/jobs/{job}/hold": MANAGERS,
    "/ui/jobs/{job}/release": MANAGERS,
}


def failed_job(client, **options):
    script = 'echo "s3cret $0" >&2; exit 1'
    job = client.submit(Command(["sh", "-c", script, "{entry}"], entries=["s3cret"], **options))
    with pytest.raises(JobFailed):
        job.wait(30)
    return job.id


def figures(access):
    families = text_string_to_metric_families(fetch(access, "/metrics").text)
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def test_every_route_for_every_caller(people):  # noqa: F811
    job = failed_job(people["ada"], queue=ML, env={"KEY": "env-value"})
    revoked = people.cluster.admit("gone")
    people.cluster.cli("access", "revoke", "gone")
    assert {route.path for route in ROUTES} == ALLOWED.keys()

    for method, route, _, _ in ROUTES:
        path = route.format(job=job)
        for token in ("", "wrong", None):
            assert fetch(revoked, path, method, token=token).status == 401, route
        for name in PEOPLE | {"kube", "rack1"}:
            answer = fetch(people.files[name], path, method)
            assert answer.status in ((200, 400, 409) if name in ALLOWED[route] else (403,)), (route, name)
            assert "env-value" not in answer.text
            assert name in MANAGERS or "s3cret" not in answer.text, (route, name)
    assert "s3cret" in fetch(people.files["ada"], f"/ui/jobs/{job}").text
    assert fetch(revoked, "/healthz", token="").json == {"status": "ok", "leader": True}


def test_the_routes_return_what_the_verbs_print(people):  # noqa: F811
    job = failed_job(people["ada"], queue=ML, name="naïve <b>")
    for name in ("ada", "bob"):
        file = people.files[name]
        for verb in ("jobs", "queues", "apps"):
            until(lambda v=verb, f=file: fetch(f, f"/api/v1/{v}").json == people.cluster.json(v, as_user=f))
        assert fetch(file, f"/api/v1/jobs/{job}").json == people.cluster.json("status", job, as_user=file)
    until(lambda: fetch(file, "/api/v1/nodes").json == people.cluster.json("nodes"))
    assert [each["id"] for each in fetch(file, "/api/v1/jobs?user=ada&queue=org&ended=1").json] == [job]
    assert fetch(file, "/api/v1/jobs?ended=0").json == []


def test_a_link_signs_in_once_as_whoever_asked_for_it(people):  # noqa: F811
    own = read_access(file := people.files["bob"])
    url, _, ticket = people.cli("bob", "dashboard").stdout.strip().partition("/#ticket=")

    assert url == own.dashboard and own.token not in ticket
    assert fetch(file, "/api/v1/jobs", token=ticket).status == 401
    assert fetch(file, "/ui/ticket", "POST", {"ticket": ticket}, token="").json == {"token": own.token}
    assert fetch(file, "/ui/ticket", "POST", {"ticket": ticket}, token="").status == 401


def test_tickets_lapse_and_are_bounded():
    tickets = Tickets()
    other, *own = [tickets.issue(token, now=0) for token in ["theirs"] + ["mine"] * 30]

    assert [tickets.redeem(each, now=1) for each in own] == [None] * 20 + ["mine"] * 10
    assert tickets.redeem(other, now=TICKET_SECONDS) is None


@pytest.mark.parametrize(
    ("request_line", "body", "status", "cause"),
    [
        ("GET /api/v1/jobs?state=failed", None, 400, "no parameter 'state': this route takes ended, user"),
        ("GET /api/v1/nodes?user=ada", None, 400, "this route takes none"),
        ("GET /api/v1/jobs?ended=-1", None, 400, "ended must be a whole number"),
        ("GET /api/v1/jobs/x", None, 400, "the job's id must be a whole number"),
        ("GET /api/v1/jobs/999999", None, 404, "there is no job 999999"),
        ("GET /api/v2/jobs", None, 404, "not found"),
        ("GET /ui/cluster?span=1y", None, 400, "span must be one of"),
        ("GET /static/../server.py", None, 404, "not found"),
        ("GET /ui/jobs/1/cancel", None, 405, "method not allowed"),
        ("POST /ui/ticket", "[" * 5000, 400, "JSON object"),
        ("POST /ui/ticket", b"\xff\xfe\xfd", 400, "JSON object"),
        ("POST /ui/ticket", "x" * 20_000, 413, "too large"),
        ("POST /ui/jobs/1/resize", {"memory": "16000"}, 400, "memory"),
        ("POST /ui/jobs/1/resize", {"parallelism": "two"}, 400, "parallelism must be a whole number"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_told_its_fault(shared, request_line, body, status, cause):
    method, path = request_line.split()
    answer = fetch(shared.access, path, method, body)

    assert (answer.status, cause in answer.json["error"]) == (status, True), answer.text
    assert answer.headers["X-Content-Type-Options"] == "nosniff"


def connect(access):
    return socket.create_connection(("127.0.0.1", urlsplit(read_access(access).dashboard).port), timeout=30)


def test_idle_and_malformed_connections_make_way_and_leave_no_trace(shared):
    post = b"POST /ui/ticket HTTP/1.1\r\nHost: x\r\n"
    beginnings = [
        b"",
        b"GET / HT",
        post + b"Content-Length: 10\r\n\r\n{",
        b"\x16\x03\x01\x02\x00\x01\r\n\r\n",
        post + b"Transfer-Encoding: chunked\r\n\r\nzz\r\n",
        post + b"Content-Encoding: gzip\r\nContent-Length: 2\r\n\r\n{}",
        b"GET /static/%00 HTTP/1.1\r\nHost: x\r\n\r\n",
        b"GET /static/" + b"x" * 5000 + b" HTTP/1.1\r\nHost: x\r\n\r\n",
        b"GET /api/v1/jobs?user=%ff HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer \xff\r\n\r\n",
    ]
    logged = shared.jobmanager.log.stat().st_size
    with ExitStack() as stack:
        oldest = [stack.enter_context(connect(shared.access)) for _ in beginnings]
        for connection, beginning in zip(oldest, beginnings, strict=True):
            connection.sendall(beginning)
        for count in range(CONNECTIONS):
            stack.enter_context(connect(shared.access))
            assert count % 32 or fetch(shared.access, "/healthz").status == 200

        assert fetch(shared.access, "/healthz").status == 200
        for connection in oldest:
            while connection.recv(65_536):
                pass
    assert b"Traceback" not in shared.jobmanager.log.read_bytes()[logged:]


def test_a_log_of_long_lines_shows_its_end(shared):
    script = "head -c 300000 /dev/zero | tr '\\0' '\\377'; echo the end"
    job = shared.client().submit(Command(["sh", "-c", script])).wait(30)

    log = fetch(shared.access, f"/ui/jobs/{job.id}/logs?task=0").json

    [piece] = log["pieces"]
    assert piece["text"].endswith("\N{REPLACEMENT CHARACTER}the end\n") and len(piece["text"]) == 100_000
    assert (log["note"], log["reaches_end"]) == ("", True)


def test_use_over_time_tells_few_queues_apart_however_many_pass():
    track = Track(span=10 * POINTS)
    for at in range(20 * POINTS):
        track.add(at, {("cpus", "allocated"): 9, ("cpus", "root.steady"): 8, ("cpus", f"root.user{at}"): 1})

    points = track.points()

    names = {name for _, sample in points for _, name in sample}
    assert len(points) == POINTS + 1 and len(names) == 7
    assert {(each["cpus", "allocated"], each["cpus", "root.steady"]) for _, each in points} == {(9, 8)}


def test_a_page_of_a_huge_array_is_small(shared):
    job = shared.client().submit(Command(["sleep", "300"], array=range(1, 1_000_001), name="huge & odd"))
    until(lambda: job.status().tasks.get("RUNNING") == 4)

    first, last = (fetch(shared.access, f"/ui/jobs/{job.id}{query}") for query in ("", "?task=1000000"))

    assert [each["index"] for each in first.json["attempts"]] == list(range(1, 41))
    assert [each["index"] for each in last.json["attempts"]] == list(range(999_961, 1_000_001))
    assert (
        first.json["graph"]["groups"] == [{"vertices": [0], "regions": 1_000_000}]
        and len(first.text) < 30_000
    )
    for query, found in (("state=running", True), ("state=waiting", False), ("user=nobody", False)):
        rows = fetch(shared.access, f"/ui/jobs?q={quote('E & O')}&{query}").json["rows"]
        assert [each["id"] for each in rows] == [job.id] * found


@pytest.mark.parametrize(("exchange", "regions"), [("blocking", [2, 2]), ("pipelined", [1])])
def test_a_flows_graph_has_its_regions(shared, tmp_path, exchange, regions):
    flow = Flow("sums", parallelism=2, exchange=exchange)
    flow.from_iterable(range(10)).key_by(lambda n: n % 2).count().write_jsonl(tmp_path / "out")
    job = shared.client().submit(flow).wait(60)

    graph = fetch(shared.access, f"/ui/jobs/{job.id}").json["graph"]

    assert [group["regions"] for group in graph["groups"]] == regions
    assert [edge["exchange"] for edge in graph["edges"]] == [exchange, "order", "order"]


PROMISED_METRICS = {
    "": "journal_full jobs_waiting job_restarts scheduling_latency_seconds job_wait_seconds "
    "job_deployment_seconds",
    "cluster version": "info",
    "state": "nodes jobs tasks jobs_ended job_state_seconds",
    "resource": "nodes_capacity nodes_allocated",
    "partition queue": "queue_applications",
    "partition queue resource": "queue_guaranteed queue_max queue_allocated queue_pending",
}
"""By their labels. Users' alerts name them, so after a release none may change or go."""


def test_metrics_keep_their_names_and_labels(shared):
    promised = {
        f"slotyard_{name}": set(labels.split())
        for labels, names in PROMISED_METRICS.items()
        for name in names.split()
    }

    families = list(text_string_to_metric_families(fetch(shared.access, "/metrics").text))

    assert {family.name for family in families} == promised.keys()
    for family in families:
        assert all(each.labels.keys() - {"le"} == promised[family.name] for each in family.samples)


def test_metrics_count_what_happened_and_ports_outlast_a_restart(cluster, gates):
    client = cluster.start(taskmanager_flags=["--memory", "1Gi"]).client()
    failed_job(client, retries=2)
    client.submit(gates.command(3, name="unique-name"))
    gates.started(2)
    until(lambda: figures(cluster.access).get(("slotyard_tasks", "RUNNING")) == 2)

    found, queue = figures(cluster.access), ("[local]default", "root.default", "cpus")

    assert all(name.startswith("slotyard_") and "unique-name" not in labels for name, *labels in found)
    assert (found["slotyard_nodes", "ALIVE"], found["slotyard_nodes_capacity", "memory"]) == (1, 2**30)
    assert (found["slotyard_queue_allocated", *queue], found["slotyard_queue_pending", *queue]) == (2, 1)
    assert (found["slotyard_jobs", "RUNNING"], found["slotyard_jobs_ended_total", "FAILED"]) == (1, 1)
    assert (
        found["slotyard_job_restarts_total",] == found["slotyard_job_state_seconds_count", "RESTARTING"] == 2
    )
    assert found["slotyard_job_wait_seconds_count",] == 2
    assert found["slotyard_job_deployment_seconds_count",] >= 3
    assert found["slotyard_scheduling_latency_seconds_sum",] > 0

    before = read_access(cluster.access).dashboard
    cluster.jobmanager.kill()
    cluster.start_jobmanager()
    assert read_access(cluster.access).dashboard == before
    assert figures(cluster.access)["slotyard_jobs", "RUNNING"] == 1
    gates.end()
    until(lambda: figures(cluster.access)["slotyard_jobs_ended_total", "FINISHED"] == 1)
    found = figures(cluster.access)
    assert found["slotyard_job_state_seconds_count", "RUNNING"] == 1
    assert found["slotyard_job_wait_seconds_count",] == found["slotyard_jobs_ended_total", "FAILED"] == 0


@pytest.mark.slow
def test_a_taken_port_stops_the_jobmanager_only_if_it_was_asked_for(cluster):
    cluster.start_jobmanager().stop()
    port = urlsplit(read_access(cluster.access).dashboard).port
    with socket.create_server(("127.0.0.1", port)):
        refused = cluster.cli("jobmanager", "--dashboard-port", port, status=1)
        moved = cluster.start_jobmanager().events("dashboard_port_in_use")

        assert "--dashboard-port" in refused.stderr and len(moved) == 1
        assert fetch(cluster.access, "/healthz").status == 200


@pytest.mark.slow
def test_a_web_server_that_cannot_start_leaves_the_scheduler_be(cluster, tmp_path):
    (broken := tmp_path / "aiohttp.py").write_text("raise ImportError('half installed')")
    cluster.start_jobmanager(env={"PYTHONPATH": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"})

    for _ in range(2):
        with pytest.raises(ConnectionError):
            fetch(cluster.access, "/healthz")

    [event] = cluster.jobmanager.events("dashboard_failed_to_start")
    assert "half installed" in event["exception"] and cluster.client().jobs() == []
    cluster.jobmanager.log.write_text("")  # Its traceback is meant.
    broken.unlink()
    assert fetch(cluster.access, "/healthz").status == 200


@pytest.mark.slow
def test_a_jobs_page_says_that_the_journal_is_full(cluster, filler, gates):  # noqa: F811
    job = cluster.client().submit(gates.command(4))
    gates.started(3)
    fill(filler)
    with pytest.raises(Refused):
        cluster.client().submit(Command(["true"]))
    gates.end(0)
    gates.started(4)

    page, log = (fetch(cluster.access, f"/ui/jobs/{job.id}{rest}").json for rest in ("", "/logs?task=0"))

    assert page["why"]["reason"] == "journal-full" and "journal has room" in log["note"]
    assert figures(cluster.access)["slotyard_journal_full",] == 1


@pytest.mark.slow
def test_a_request_in_flight_ends_with_the_leadership(cluster, postgres, gates):
    client = cluster.start(jobmanager_flags=["--journal", url := postgres.new_database()]).client()
    job = client.submit(gates.command(1))
    gates.started(1)
    assert fetch(cluster.access, "/healthz").status == 200
    cluster.taskmanagers["node1"].signal(signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        # Those beyond a user's four wait for a turn, behind reads of the stopped node's log.
        answers = [pool.submit(fetch, cluster.access, f"/ui/jobs/{job.id}/logs") for _ in range(6)]
        others = "datname = current_database() AND pid <> pg_backend_pid()"
        until(lambda: sum(each.running() for each in answers) == 6 and fetch(cluster.access, "/healthz"))
        postgres.sql(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {others}", url)

        assert any("stopped leading" in each.result().json.get("error", "") for each in answers)
    cluster.taskmanagers["node1"].signal(signal.SIGCONT)
    assert not cluster.jobmanager.events("dashboard_request_failed")


@pytest.mark.slow
def test_beyond_loopback_it_has_the_clusters_certificate(cluster):
    cluster.start_jobmanager("--advertise", "head.invalid", wait=False)
    until(cluster.access.exists)
    url = urlsplit(read_access(cluster.access).dashboard)
    local = cluster.directory / "local.json"
    local.write_text(cluster.access.read_text().replace("head.invalid", "127.0.0.1"))

    with connect(local) as plain:
        plain.sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert b"HTTP" not in plain.recv(100)
    assert url.scheme == "https" and fetch(local, "/api/v1/jobs").json == []
    assert "Traceback" not in cluster.jobmanager.log.read_text()
    assert cluster.json("dashboard", as_user=local)["url"] == f"https://127.0.0.1:{url.port}"


@pytest.mark.slow
def test_a_standby_is_healthy_and_serves_once_it_leads(cluster, postgres):
    with closing(Standbys(cluster, postgres.url())) as standbys:
        first, second = standbys.add(), standbys.add()
        until((file := second.state_dir / "access.json").exists)

        statuses = [fetch(file, path).status for path in ("/healthz", "/healthz?leader", "/api/v1/jobs")]
        assert statuses == [200, 503, 503]
        first.kill()
        until(lambda: fetch(file, "/healthz?leader").status == 200)
        assert fetch(file, "/api/v1/jobs").json == []
