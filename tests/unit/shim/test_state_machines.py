import random
from dataclasses import replace

import pytest

from shim.context import Context
from shim.messages import (
    Abandon,
    AddApplication,
    Admit,
    Allocation,
    Ask,
    Bind,
    Evict,
    Moved,
    Pod,
    Release,
    RemoveApplication,
    Termination,
    WithdrawAsk,
)
from shim.standalone.restarts import BackOff
from slotyard.manifests.model import ApplicationSpec, AskSpec, Phase, TaskGroup

STOPPED, TIMEOUT, PREEMPTED, REPLACED = Termination
PLACEHOLDERS = ["tg-0-0:a@1", "tg-0-1:a@1"]


def pod(key, application="app", queue="", members=0, hard=False):
    groups = (TaskGroup("workers", members, {"vcore": 1000}, {}),) if members else ()
    spec = ApplicationSpec(application, queue, "nobody", (), {}, groups, hard)
    return Pod(key, key, spec, AskSpec({"vcore": 1000}, {}))


def allocation(uuid, key):
    return Allocation(uuid, "app", key, "lab5")


def release(uuid, key, termination=STOPPED, message=""):
    return Release(uuid, "app", key, termination, message)


def take(context, kind=None):
    return [each for each in context.take() if (isinstance(each, kind) if kind else type(each) is not Moved)]


def asked(context):
    return [each.pod.key for each in take(context, Ask)]


def accepted(*pods):
    context = Context()
    for each in pods:
        context.add_pod(each)
    context.take()
    context.application("app").accepted()
    return context


def running(*pods):
    context = accepted(*pods)
    for number, key in enumerate(asked(context), 1):
        context.allocated(allocation(str(number), key))
    context.take()
    return context


def test_asks_wait_for_acceptance_and_allocations_are_bound():
    context, first, second = Context(), pod("a@1"), pod("b@1")
    context.add_pod(first)
    context.add_pod(second)
    assert take(context) == [RemoveApplication("app"), AddApplication(first.application)]

    context.application("app").accepted()
    assert take(context) == [Admit("a@1"), Admit("b@1"), Ask(first, False, True), Ask(second, False, False)]

    context.allocated(allocation("1", "a@1"))
    assert take(context) == [Bind(allocation("1", "a@1"))]


def test_rejection_ends_every_pod():
    context = Context()
    context.add_pod(pod("a@1"))
    context.take()

    context.application("app").rejected("no queue")

    assert take(context) == [Abandon("a@1", Phase.REJECTED, "no queue")]
    assert context.applications == {}


def test_a_rejected_ask_is_tried_once_more_with_its_application_added_again():
    context = accepted(pod("a@1"))
    context.take()

    context.application("app").ask_rejected("a@1", "unknown application")
    assert take(context) == [AddApplication(pod("a@1").application)]
    context.application("app").accepted()
    assert asked(context) == ["a@1"]
    context.application("app").ask_rejected("a@1", "no good")
    assert take(context) == [Abandon("a@1", Phase.REJECTED, "no good")]


def test_an_allocation_that_crosses_a_deletion_is_given_back():
    context = accepted(pod("a@1"), pod("b@1"))
    context.take()

    context.remove_pod("a@1")
    context.allocated(allocation("1", "a@1"))

    assert take(context) == [WithdrawAsk("app", "a@1"), release("1", "a@1")]


def test_replacing_every_pod_starts_a_new_application_once_the_old_pods_are_gone():
    context, successor = running(pod("a@1")), pod("a@2", queue="root.other")

    context.remove_pod("a@1")
    context.add_pod(successor)
    assert take(context) == [release("1", "a@1")]

    context.released(release("1", "a@1"))
    assert take(context)[-2:] == [RemoveApplication("app"), AddApplication(successor.application)]


def test_only_its_own_successor_waits_for_a_stopping_pod():
    context = running(pod("a@1"), pod("b@1"))

    context.remove_pod("a@1")
    context.add_pod(pod("a@2"))
    context.add_pod(pod("c@2"))
    assert asked(context) == ["c@2"]

    context.released(release("1", "a@1"))
    assert asked(context) == ["a@2"]


@pytest.mark.parametrize(("termination", "confirmed"), [(PREEMPTED, True), (STOPPED, False)])
def test_an_evicted_pod_is_confirmed_once_it_has_stopped_and_asks_again(termination, confirmed):
    context, announced = running(pod("a@1")), release("1", "a@1", termination, "why")

    context.released(announced)
    assert take(context) == [Evict("a@1", "why")]

    context.requeue_pod("a@1")
    assert take(context) == [announced] * confirmed + [Ask(pod("a@1"), False, True)]


def test_recovery_adopts_what_is_wanted_releases_the_rest_and_never_removes_the_application():
    context = Context()
    context.add_pod(pod("a@1", members=2))
    context.add_pod(pod("b@1", members=2))
    context.allocated(allocation("1", "a@1"), adopted=True)
    context.allocated(allocation("2", "gone@1"), adopted=True)
    assert take(context) == [
        Bind(allocation("1", "a@1")),
        release("2", "gone@1"),
        AddApplication(pod("a@1").application),
    ]

    context.application("app").rejected("it belongs to another user")
    assert asked(context) == ["b@1"]


@pytest.mark.parametrize("core_has_it", [True, False])
def test_recovery_does_not_place_an_accepted_application_again(core_has_it):
    context, waiting = Context(), replace(pod("a@1"), admitted=True)
    context.add_pod(waiting)
    assert take(context) == [AddApplication(waiting.application)]

    context.application("app").rejected("the cause")
    assert asked(context) == ["a@1"]

    if core_has_it:
        context.allocated(allocation("1", "a@1"))
        assert take(context) == [Bind(allocation("1", "a@1"))]
        return
    context.application("app").ask_rejected("a@1", "unknown application")
    context.take()
    context.application("app").rejected("the cause")
    context.take()
    context.application("app").ask_rejected("a@1", "unknown application")
    assert take(context) == [Abandon("a@1", Phase.REJECTED, "the cause")]


def test_a_gang_holds_its_pods_back_until_every_placeholder_is_allocated():
    context = accepted(pod("a@1", members=2), pod("b@1"))
    assert asked(context) == PLACEHOLDERS

    context.allocated(allocation("1", PLACEHOLDERS[0]))
    assert take(context) == []
    context.released(release("1", PLACEHOLDERS[0]))  # Its node is lost.
    context.allocated(allocation("2", PLACEHOLDERS[1]))
    assert asked(context) == PLACEHOLDERS[:1]
    context.allocated(allocation("3", PLACEHOLDERS[0]))
    assert asked(context) == ["a@1", "b@1"]

    context.released(release("2", PLACEHOLDERS[1], REPLACED))
    assert take(context) == [release("2", PLACEHOLDERS[1], REPLACED)]


@pytest.mark.parametrize("hard", [True, False])
def test_a_gang_that_times_out_fails_if_hard_and_goes_on_if_soft(hard):
    first = pod("a@1", members=2, hard=hard)
    context = accepted(first)
    context.take()
    context.allocated(allocation("1", PLACEHOLDERS[0]))

    context.released(release("1", PLACEHOLDERS[0], TIMEOUT))
    context.application("app").ask_timed_out(PLACEHOLDERS[1])

    confirmation, outcome = take(context)
    assert confirmation == release("1", PLACEHOLDERS[0], TIMEOUT)
    assert outcome.phase is Phase.FAILED if hard else outcome == Ask(first, False, True)


def test_back_off_doubles_to_a_bound_and_a_long_run_resets_it():
    back_off = BackOff()

    assert [back_off.delay_after(1) for _ in range(12)] == [0, 1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300]
    assert [back_off.delay_after(600), back_off.delay_after(1)] == [0, 1]


class World:
    """A core and a back end that answer late, and do what they may at random."""

    def __init__(self, seed):
        self.random, self.context = random.Random(seed), Context()
        self.wanted, self.bound, self.evicting = {}, {}, []
        self.asks, self.held, self.announced, self.serial = {}, {}, set(), 0
        self.answers, self.verdicts = [], []

    def carry_out(self):
        for each in self.context.take():
            match each:
                case AddApplication():
                    self.verdicts.append(self.random.random() < 0.9)
                case Ask(asker):
                    self.asks[asker.key] = None
                case WithdrawAsk(_, key):
                    self.asks.pop(key, None)
                case Release(uuid, _, _, termination) if uuid in self.held:
                    assert termination is STOPPED or uuid in self.announced
                    del self.held[uuid]
                    if termination is STOPPED:
                        self.answers.append(each)
                case Bind(granted):
                    assert granted.key in self.wanted and granted.key not in self.bound
                    self.bound[granted.key] = granted.uuid
                case Evict(key):
                    del self.bound[key]
                    self.evicting.append(key)
                case Abandon(key):
                    self.forget(key)

    def forget(self, key):
        del self.wanted[key]
        self.bound.pop(key, None)
        self.evicting = [each for each in self.evicting if each != key]

    def progress(self):
        if self.asks and self.random.random() < 0.5:
            key, self.serial = self.asks.popitem()[0], self.serial + 1
            self.held[str(self.serial)] = key
            self.answers.append(allocation(str(self.serial), key))
        elif self.verdicts and self.random.random() < 0.5:
            application = self.context.application("app")
            application.accepted() if self.verdicts.pop() else application.rejected("no")
        elif self.evicting and self.random.random() < 0.5:
            self.context.requeue_pod(self.evicting.pop())
        elif self.answers:
            answer = self.answers.pop(0)
            (self.context.allocated if isinstance(answer, Allocation) else self.context.released)(answer)

    def disturb(self):
        key, draw = f"{self.random.choice('abc')}@{self.random.choice('12')}", self.random.random()
        if draw < 0.4 and key not in self.wanted:
            self.wanted[key] = pod(key, members=self.random.choice([0, 2]), hard=self.random.random() < 0.5)
            self.context.add_pod(self.wanted[key])
        elif draw < 0.6 and key in self.wanted:
            self.forget(key)
            self.context.remove_pod(key)
        elif draw < 0.95 and (free := sorted(self.held.keys() - self.announced)):
            uuid = self.random.choice(free)
            key = self.held[uuid]
            kind = self.random.choice([STOPPED, PREEMPTED, *[TIMEOUT] * key.startswith("tg-")])
            self.held.pop(uuid) if kind is STOPPED else self.announced.add(uuid)
            self.answers.append(release(uuid, key, kind))
        elif draw >= 0.95:
            self.restart()

    def restart(self):
        self.context, self.bound, self.evicting = Context(), {}, []
        self.asks, self.answers, self.verdicts = {}, [], []
        for each in self.wanted.values():
            self.context.add_pod(each)
        for uuid, key in self.held.items():
            self.context.allocated(allocation(uuid, key), adopted=True)
            if uuid in self.announced:
                self.answers.append(release(uuid, key, PREEMPTED))

    def settle(self):
        while self.asks or self.verdicts or self.evicting or self.answers:
            self.progress()
            self.carry_out()


def test_whatever_happens_each_pod_ends_up_with_one_allocation_and_nothing_leaks():
    for seed in range(300):
        world = World(seed)
        for _ in range(150):
            world.disturb() if world.random.random() < 0.3 else world.progress()
            world.carry_out()
        world.settle()

        real = {uuid: key for uuid, key in world.held.items() if not key.startswith("tg-")}
        assert real == {world.bound.get(key): key for key in world.wanted}, seed

        for key in list(world.wanted):
            world.forget(key)
            world.context.remove_pod(key)
        world.carry_out()
        world.settle()
        assert (world.held, world.context.applications) == ({}, {}), seed
