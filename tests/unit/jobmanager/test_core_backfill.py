import random
from heapq import heappop, heappush
from math import inf

import pytest

from jobmanager.core.decisions import Allocated
from jobmanager.core.reservations import DELAY, PATIENCE
from tests.core import Core, audit, config, cpus, gpus, held, terms
from tests.queues import queue


def cluster(policy="easy", leaves=None, **nodes):
    return Core(config(*(leaves or [queue("default")]), backfill=policy), **nodes)


def job(core, size, limit=0, count=1, gang=0, one_per_node=False, **application):
    ask = core.ask(
        gang or count, terms(size, duration=limit, gang=gang, one_per_node=one_per_node), **application
    )
    core.schedule()
    return ask


def end(core, *asks):
    for ask in asks:
        core.rm.remove_application(ask.application)
    core.schedule()


def test_only_what_ends_in_time_passes_a_gang():
    core = cluster(a=2, b=2)
    running = job(core, 2, 100)
    gang = job(core, 1, 50, gang=4)
    long, unlimited, short = job(core, 1, 101), job(core, 1), job(core, 1, 100)

    assert [bool(held(each)) for each in (gang, long, unlimited, short)] == [False, False, False, True]
    assert core.why(gang).starts_in == 100
    assert "should start within 1m40s" in core.why(gang).message
    assert core.why(long).reason == "reserved"
    assert "add up to under 1m40s may use the held room" in core.why(long).message
    core.wait(100)
    end(core, running, short)
    assert len(held(gang)) == 4
    audit(core.partition)


@pytest.mark.parametrize("nodes", [{"a": 10}, dict.fromkeys("abcdefghij", 1)])
def test_what_the_first_will_not_need_goes_to_long_work(nodes):
    core = cluster(**nodes)
    job(core, 1, 100, gang=6)
    first = job(core, 1, 10, gang=8)
    others = [job(core, 1) for _ in range(3)]

    assert [bool(held(each)) for each in others] == [True, True, False]
    assert core.why(first).starts_in == 100


def test_an_early_end_brings_the_start_forward():
    core = cluster(a=4)
    early, _ = job(core, 1, 1000), job(core, 1, 100)
    first = job(core, 4, 10)
    core.wait(DELAY)
    assert core.why(first).starts_in == 1000 - DELAY
    end(core, early)

    assert core.why(first).starts_in == 100 - DELAY
    assert not held(job(core, 1, 500))


def test_it_waits_on_the_node_that_is_free_first():
    core = cluster(a=4, b=4)
    job(core, 1, 1000), job(core, 3, 100)
    first = job(core, 4, 10)
    long = job(core, 3, 5000)

    assert core.why(first).starts_in == 100
    assert held(long)


def test_with_no_limits_nothing_is_lent():
    core = cluster(a=4)
    job(core, 1), job(core, 1, 100)
    first = job(core, 4, 10)
    core.wait(DELAY)

    assert not held(job(core, 1, 1))
    assert core.why(first).starts_in is None
    assert "no time limit" in core.why(first).message


def test_a_file_that_names_no_policy_lends_nothing():
    core = Core(config(queue("default")), a=4)
    job(core, 2, 100)
    first = job(core, 4, 10)
    core.wait(DELAY)

    assert not held(job(core, 1, 1))
    assert core.why(first).starts_in is None


def test_a_reservation_does_not_lapse_before_its_start():
    core = cluster(a=4)
    job(core, 2, 10 * PATIENCE)
    first, unlimited = job(core, 4, 10), job(core, 1)
    for _ in range(9):
        core.wait(PATIENCE)

    assert first.gathering and not held(unlimited)


def test_the_first_in_line_is_told_its_start_with_no_reservation():
    core = cluster(a=1)
    job(core, 1, 100)
    first, second = job(core, 1, 10), job(core, 1, 10)
    core.wait(10)

    assert not first.gathering
    assert (core.why(first).starts_in, core.why(second).starts_in) == (90, None)


def test_held_quota_is_lent_too():
    core = cluster(leaves=[queue("default", max=4)], a=100)
    running = job(core, 2, 100)
    first = job(core, 4, 10)
    long, short = job(core, 1, 200), job(core, 1, 50)

    assert [bool(held(each)) for each in (first, long, short)] == [False, False, True]
    assert core.why(first).starts_in == 100
    end(core, running, short)
    assert held(first)


def test_work_on_other_nodes_does_not_use_up_the_quota_of_the_first():
    core = cluster(leaves=[queue("default", max=5), queue("other")], large=4)
    running = job(core, 4, 100, queue="root.other")
    core.add_node("small", cpus(2))
    first = job(core, 4, 10)
    fitting, excess = job(core, 1), job(core, 1)

    assert (bool(held(fitting)), bool(held(excess))) == (True, False)
    end(core, running)
    assert held(first)


def test_gpus_are_lent():
    core = cluster()
    core.add_node("a", cpus(8), gpus=["t4"] * 2)
    asks = [
        core.ask(1, gpus(count, duration=limit)) for count, limit in [(1, 100), (2, 9), (0.5, 200), (0.5, 50)]
    ]
    core.schedule()

    assert [bool(held(each)) for each in asks] == [True, False, False, True]


def test_a_borrowed_slot_goes_back_before_a_task_that_could_end_late():
    core = cluster(a=4)
    job(core, 2, 100)
    job(core, 1, 10, gang=4)
    array = job(core, 1, 30, count=50)
    slot = held(array)[0]

    core.wait(60)
    assert not core.rm.at_boundary(slot)
    core.wait(11)
    assert core.rm.at_boundary(slot)
    core.rm.release(slot)
    core.schedule()
    assert len(held(array)) == 1


def test_under_fcfs_nothing_passes_but_for_what_could_never_run():
    core = cluster("fcfs", a=4)
    running, _ = job(core, 2, 100), job(core, 9, 1)
    passing, first, behind = job(core, 1, 1), job(core, 3, 10), job(core, 1, 1)

    assert (bool(held(passing)), bool(held(behind))) == (True, False)
    assert first.application.id in core.why(behind).message
    end(core, running, passing)
    assert held(first) and held(behind)


def test_those_that_pass_the_first_leave_it_a_place_among_the_running_applications():
    core = cluster(leaves=[queue("default", maxapplications=2), queue("other")], large=4)
    running = job(core, 4, 100, queue="root.other")
    core.add_node("small", cpus(2))
    first, passing, excess = job(core, 4, 10), job(core, 1), job(core, 1)

    assert (bool(held(passing)), bool(held(excess)), core.why(first).starts_in) == (True, False, 100)
    end(core, running)
    assert held(first)


@pytest.mark.parametrize("policy", ["none", "easy"])
def test_a_job_that_can_no_longer_run_gives_back_the_place_that_was_kept_for_it(policy):
    core = cluster(policy, [queue("default", maxapplications=1), queue("other")], large=4)
    job(core, 4, 100, queue="root.other")
    core.add_node("small", cpus(2))
    running, first, behind = job(core, 1), job(core, 4, 10), job(core, 1)
    end(core, running)
    assert first.application.seated and not held(behind)
    core.rm.remove_node(core.partition.books.nodes.by_id["large"])
    core.wait(1)

    assert held(behind)


def test_room_is_not_held_on_a_node_that_will_be_too_near_its_end():
    core = cluster()
    core.rm.set_lifetime(core.add_node("ending", cpus(4)), 150)
    job(core, 3, 100)
    core.add_node("lasting", cpus(4))
    job(core, 3, 300)
    first = job(core, 4, 100)
    assert core.why(first).starts_in == 300
    core.wait(DELAY)

    assert [node.id for node in first.gathering.nodes] == ["lasting"]


def test_room_that_a_shorter_time_limit_makes_spare_is_used_at_once():
    core = cluster(a=6)
    job(core, 2, 100)
    shortened = job(core, 2, 1000)
    job(core, 4, 10)
    long = job(core, 1)
    assert not held(long)
    core.rm.set_duration(shortened, 50)
    core.schedule()

    assert held(long)


@pytest.mark.parametrize("policy", ["fcfs", "easy", "predictive"])
@pytest.mark.parametrize("limits", [[0], [0, 30, 30]])
@pytest.mark.parametrize("seed", range(3))
def test_a_stream_of_jobs_with_no_time_limit_does_not_starve_a_gang(policy, limits, seed):
    draw, core, ends, gang = random.Random(seed), cluster(policy, a=3, b=3), {}, None
    for second in range(100):
        stream = job(core, 1, draw.choice(limits), user=draw.choice("xy"))
        ends[stream] = draw.randint(3, 9)
        ends = {ask: left - bool(held(ask)) for ask, left in ends.items() if not ask.application.ended}
        end(core, *(ask for ask, left in ends.items() if not left))
        gang = job(core, 1, gang=6) if second == 20 else gang
        core.wait(1)

    assert held(gang)


def test_jobs_that_each_have_their_own_time_limit_share_lanes_until_a_node_has_an_end():
    core = cluster(a=1)
    running = job(core, 1, 100)
    asks = [core.ask(1, terms(duration=5000 - number)) for number in range(1500)]
    assert len(core.partition.books.waiting.lanes) < 1010
    core.rm.set_lifetime(core.partition.books.nodes.by_id["a"], 3501)
    end(core, running)

    assert held(asks[-1])


def run_once(core, user, seconds):
    ask = job(core, 1, 10_000, user=user)
    core.wait(seconds)
    end(core, ask)


@pytest.mark.parametrize(
    ("policy", "scale", "later", "winner"),
    [
        ("predictive", 1, 0, "quick"),
        ("easy", 1, 0, "slow"),
        ("predictive", 0.001, 0, "slow"),
        ("predictive", 1, 64 * 5000, "slow"),
    ],
)
def test_a_job_that_is_predicted_to_be_short_goes_first_for_a_bounded_time(policy, scale, later, winner):
    core = cluster(policy, a=1)
    for _ in range(3):
        run_once(core, "slow", 9000 * scale)
        run_once(core, "quick", 20 * scale)
    running = job(core, 1)
    asks = {"slow": job(core, 1, 10_000, user="slow")}
    core.wait(later)
    asks["quick"] = job(core, 1, 10_000, user="quick")
    end(core, running)

    assert [user for user, ask in asks.items() if held(ask)] == [winner]


def workload(draw, most):
    time = 0
    for _ in range(120):
        time += draw.choice([0, 0, 5, 40, 200])
        limit = draw.choice([20, 100, 400, 2000])
        yield time, draw.choice([1, 1, 2, draw.randint(1, most)]), limit, draw.randint(1, limit)


def play(core, jobs, submit, watch=lambda asks: None):
    """Each job's start."""
    starts, ends, asks, numbers = {}, [], {}, {}
    arrivals = list(enumerate(jobs))[::-1]
    while arrivals or ends:
        core.now = min(arrivals[-1][1][0] if arrivals else inf, ends[0][0] if ends else inf)
        core.rm.advance(core.now)
        while ends and ends[0][0] == core.now:
            core.rm.remove_application(asks.pop(heappop(ends)[1]).application)
        while arrivals and arrivals[-1][1][0] == core.now:
            number, (_, size, limit, _) = arrivals.pop()
            asks[number] = submit(size, limit)
            numbers[asks[number]] = number
        for decision in core.wait():
            if isinstance(decision, Allocated):
                number = numbers[decision.allocations[0].ask]
                starts[number] = core.now
                heappush(ends, (core.now + jobs[number][3], number))
        watch(asks)
    return starts


def textbook(jobs, free, backfill):
    starts, running, line, arrivals = {}, [], [], list(range(len(jobs)))
    while arrivals or running:
        now = min([jobs[n][0] for n in arrivals[:1]] + [starts[n] + jobs[n][3] for n in running])
        free += sum(jobs[n][1] for n in running if starts[n] + jobs[n][3] == now)
        running = [n for n in running if starts[n] + jobs[n][3] > now]
        while arrivals and jobs[arrivals[0]][0] == now:
            line.append(arrivals.pop(0))
        shadow, extra = None, 0
        for n in list(line):
            _, size, limit, _ = jobs[n]
            if size <= free and (shadow is None or (backfill and (now + limit <= shadow or size <= extra))):
                extra = extra - size * (now + limit > shadow) if shadow else 0
                free, starts[n] = free - size, now
                line.remove(n)
                running.append(n)
            elif shadow is None:
                due = {starts[r] + jobs[r][2]: 0 for r in running}
                due = {t: free + sum(jobs[r][1] for r in running if starts[r] + jobs[r][2] <= t) for t in due}
                shadow = min(t for t in due if due[t] >= size)
                extra = due[shadow] - size
    return starts


@pytest.mark.parametrize("policy", ["fcfs", "easy"])
@pytest.mark.parametrize("seed", range(4))
def test_the_baselines_start_every_job_when_the_textbook_does(policy, seed):
    core, jobs = cluster(policy, pool=16), list(workload(random.Random(seed), 16))

    starts = play(core, jobs, lambda size, limit: core.ask(1, terms(size, duration=limit)))

    assert starts == textbook(jobs, 16, policy == "easy")


@pytest.mark.parametrize("policy", ["easy", "predictive"])
@pytest.mark.parametrize("seed", range(5))
def test_no_job_starts_later_than_it_was_reserved_for(policy, seed):
    draw = random.Random(seed)
    core, jobs, promised = cluster(policy, a=2, b=4, c=4, d=6), list(workload(draw, 16)), {}

    def submit(size, limit):
        gang = size if size > 6 or draw.random() < 0.5 else 0
        return core.ask(
            gang or 1, terms(1 if gang else size, duration=limit, gang=gang), user=draw.choice("xyz")
        )

    def watch(asks):
        audit(core.partition)
        for number, ask in asks.items():
            if ask.gathering:
                promised[number] = min(promised.get(number, inf), ask.gathering.start)

    starts = play(core, jobs, submit, watch)

    assert len(starts) == len(jobs) and len(promised) > 10
    assert all(starts[number] <= start < inf for number, start in promised.items())
