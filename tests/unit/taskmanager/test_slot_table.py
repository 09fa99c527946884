import random

import pytest

from taskmanager.slot_table import Deployment, SlotTasks


def staged(*subtasks):
    return Deployment([(subtask, 7, b"", 0) for subtask in subtasks])


def test_only_unclaimed_tasks_are_returned():
    tasks = SlotTasks()
    tasks.staged += [staged(10, 11, 12, 13), staged(14)]
    _, tickets = tasks.hand_over()

    revocation = tasks.revoke(unclaimed=tickets[2:], wanted=lambda subtask: subtask != 13)
    assert revocation.returned == [(12, 7), (14, 7)]
    assert revocation.reissue == [tickets[3]]
    assert revocation.running == (tickets[1], 11, 7)
    assert tasks.held() == [(10, 7), (11, 7), (13, 7)]


@pytest.mark.parametrize("tickets", [[1], [0, 0], [0, 1, 2]])
def test_outcome_out_of_turn_is_refused_and_changes_nothing(tickets):
    tasks = SlotTasks()
    tasks.staged.append(staged(10, 11))
    tasks.hand_over()
    with pytest.raises(ValueError, match="outcome"):
        tasks.complete(tickets)
    assert tasks.held() == [(10, 7), (11, 7)]


@pytest.mark.parametrize("seed", range(20))
def test_each_task_either_runs_or_is_returned(seed):
    chance, tasks = random.Random(seed), SlotTasks()
    pipe, claimed, done, returned, total = [], [], [], [], 0
    for _ in range(300):
        match chance.randrange(5):
            case 0:
                tasks.staged.append(staged(*range(total, total := total + chance.randint(1, 5))))
            case 1 if tasks.staged:
                pipe += tasks.hand_over()[1]
            case 2 if pipe:
                claimed.append(pipe.pop(0))
            case 3:
                done += [subtask for _, subtask, _ in tasks.complete(claimed[:2])]
                del claimed[:2]
            case 4:
                unwanted = set(chance.sample(range(total), total // 2))
                revocation = tasks.revoke(pipe, unwanted.__contains__)
                pipe = revocation.reissue
                returned += [subtask for subtask, _ in revocation.returned]
                assert [ticket for ticket, _, _ in filter(None, [revocation.running])] == claimed[-1:]
    assert sorted(done + returned + [subtask for subtask, _ in tasks.held()]) == list(range(total))
