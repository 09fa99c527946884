"""The scheduling cases, on a cluster that brings its own nodes, as YuniKorn's resource managers do."""

from collections import defaultdict

from jobmanager.config.loading import load
from jobmanager.core.decisions import Allocated, Cause, Revoked
from jobmanager.core.objects import Shape, Submission, Terms
from jobmanager.core.placement import Applicant
from jobmanager.core.rmproxy import RMProxy
from slotyard.resources import Resources
from tests.conformance.cases import as_yaml, yunikorn_cases
from tests.core import audit

TERMINATIONS = {
    Cause.PREEMPTED: "PREEMPTED_BY_SCHEDULER",
    Cause.TIMEOUT: "TIMEOUT",
    Cause.PLACEHOLDER_REPLACED: "PLACEHOLDER_REPLACED",
}


def config_of(document):
    loaded = load(as_yaml(document))
    assert loaded.config, loaded.problems
    return loaded.config


def key_of(ask):
    return ask.key.partition("\0")[0]


def today(states):
    """Later YuniKorns have no Starting, and enter Running in its place."""
    states = [str(state) for state in states]
    return [
        "Running" if state == "Starting" else state
        for before, state in zip([None, *states], states, strict=False)
        if (before, state) != ("Starting", "Running")
    ]


class Replay:
    """Each step is the method of its name. It confirms at once whatever the core takes back."""

    def __init__(self, case):
        config = config_of(case["config"])
        self.rm = RMProxy(config=config)
        self.rm.add_cluster("rm")
        self.partition = self.rm.partitions[f"[rm]{config.partitions[0].name}"]
        self.nodes = self.partition.books.nodes.by_id
        self.apps, self.order, self.released, self.now = {}, [], defaultdict(list), 0
        for name, capacity in case["nodes"].items():
            self.rm.set_schedulable(self.rm.add_node(self.partition, name, Resources(capacity), {}), True)

    def app(self, id, queue, user="testuser", groups=("testgroup",), tags=None, **gang):
        submission = Submission(
            id,
            Applicant(user, tuple(groups), queue, tags or {}),
            placeholder_ask=Resources(gang.pop("placeholder_ask", None)),
            placeholder_timeout=gang.pop("timeout_seconds", 0) or 900,
            hard=gang.pop("gang_style", "") == "Hard",
        )
        assert not gang, f"unknown fields: {gang}"
        self.apps[id] = self.rm.add_application(self.partition, submission)

    def ask(self, app, key, resource, count=1, **fields):
        """The cases describe a YuniKorn in which every allocation has an ask of its own."""
        for number in range(0 if self.apps[app].ended else count):
            self.rm.ask(self.apps[app], f"{key}\0{number}", self._terms(resource, **fields), 1)

    def running(self, app, key, resource, node, **fields):
        self.rm.adopt(self.apps[app], key, self._terms(resource, **fields), self.nodes[node])

    def schedule(self, limit=None):
        goal = len(self.order) + limit if limit else None
        while goal is None or len(self.order) < goal:
            # YuniKorn reserves and preempts in the same walk in which it allocates.
            self.rm.review()
            if not self._confirm(self.rm.schedule(0) or self.rm.schedule(1)):
                return

    def advance(self, seconds):
        self.now += seconds
        self.rm.advance(self.now)
        while self._confirm(self.rm.schedule(0)):
            pass

    def release(self, app):
        for allocation in list(self.apps[app].allocations.values()):
            self.rm.release(allocation)

    def resize(self, app, key, resource):
        application = self.apps[app]
        placed = [each for each in application.allocations.values() if key_of(each.ask) == key]
        for allocation in placed:
            self.rm.record_size(allocation, Resources(resource))
        pending = [ask for ask in application.asks.values() if key_of(ask) == key]
        for ask in pending:
            self.rm.ask(application, ask.key, ask.terms._replace(shape=Shape(Resources(resource))), 1)
        assert placed or pending

    def reload(self, config):
        self.rm.configure(config_of(config))

    def expect(self, **checks):
        for check, expected in checks.items():
            if check == "order":
                assert self.order == expected
            else:
                found = {name: self._observe(check, name, value) for name, value in expected.items()}
                assert found == expected, check

    def _observe(self, check, name, expected):
        match check:
            case "allocations":
                return len(self.apps[name].allocations)
            case "on_node":
                return len(self.nodes[name].allocations)
            case "used" | "pending":
                queue = self.partition.tree.by_path.get(name.lower())
                amounts = {} if queue is None else queue.allocated if check == "used" else queue.pending
                return {resource: amounts.get(resource, 0) for resource in expected}
            case "released":
                return sorted(self.released[name])
            case "state":
                return today([self.apps[name].state])[0]
            case "history":
                return today(self.apps[name].history[1:])
        raise AssertionError(f"unknown check: {check}")

    def _terms(self, resource, priority=0, task_group="", placeholder=False, allow_preempt_self=True):
        return Terms(
            Shape(Resources(resource)),
            priority,
            preemptible=allow_preempt_self,
            task_group=task_group,
            placeholder=placeholder and bool(task_group),
        )

    def _confirm(self, decisions):
        for decision in decisions:
            if isinstance(decision, Allocated):
                self.order += [key_of(each.ask) for each in decision.allocations]
            elif isinstance(decision, Revoked):
                self.released[TERMINATIONS[decision.cause]].append(key_of(decision.allocation.ask))
                self.rm.release(decision.allocation, decision.cause is Cause.PLACEHOLDER_REPLACED)
        return bool(decisions)


@yunikorn_cases("scheduling.json")
def test_scheduling(case):
    replay = Replay(case)
    for step in case["steps"]:
        getattr(replay, step["op"])(**{field: value for field, value in step.items() if field != "op"})
        audit(replay.partition)
