from pipeline.grammars.queues import MAX_STARTED, RunQueue, Task


def filled(tasks):
    queue = RunQueue(0.01)
    for task in tasks:
        queue.add(task)
    return queue


def test_tenants_go_round_robin_and_the_least_run_task_goes_first():
    slow, slower, new = (Task("a", None, seconds=seconds) for seconds in (0.1, 0.2, 0))
    other = Task("b", None, seconds=3)
    assert list(iter(filled([slower, slow, new, other]).pop, None)) == [new, other, slow, slower]


def test_a_stream_with_quick_masks_goes_before_new_tasks_until_they_turn_slow():
    stream, new = Task("a", None, slow=False), Task("a", None)
    for slow, first in ((False, stream), (True, new)):
        for _ in range(20):
            stream.slow = slow
            stream.finish_jobs()
        stream.seconds = 0.01
        assert filled([new, stream]).pop() is first


def test_long_tasks_end_one_after_another():
    first, second = Task("a", None, arrived=1, seconds=3), Task("a", None, arrived=2, seconds=1)
    assert filled([second, first]).pop() is first


def test_one_tenant_cannot_start_workers_without_bound():
    started = [Task("a", None, process="a process", seconds=1) for _ in range(MAX_STARTED)]
    new, other = Task("a", None), Task("b", None)
    queue = filled([new, *started, other])
    assert [queue.pop() for _ in range(3)] == [started[0], other, new]
