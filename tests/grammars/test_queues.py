from pipeline.grammars.queues import MAX_STARTED, RunQueue, Task


def filled(tasks):
    queue = RunQueue(0.01)
    for task in tasks:
        queue.add(task)
    return queue


def test_tenants_take_turns_and_each_runs_first_what_has_run_least():
    slow, slower, new = (Task("a", None, seconds=seconds) for seconds in (1, 2, 0))
    other = Task("b", None, seconds=3)
    assert list(iter(filled([slower, slow, new, other]).pop, None)) == [new, other, slow, slower]


def test_one_tenant_cannot_start_workers_without_bound():
    started = [Task("a", None, process="a process", seconds=1) for _ in range(MAX_STARTED)]
    new, other = Task("a", None), Task("b", None)
    queue = filled([new, *started, other])
    assert [queue.pop() for _ in range(3)] == [started[0], other, new]
