from pipeline.messages.control import GetResponse, PutResponse, StoredResponse
from pipeline.supervisor.response_store import ResponseStore


def test_the_store_is_bounded_private_and_evicts_from_the_largest_tenant():
    store, small = ResponseStore(10_000), StoredResponse(b"{}", b"[]")
    store.handle(PutResponse("", "light", "only", small))
    for n in range(100):
        store.handle(PutResponse("", "heavy", str(n), StoredResponse(b"{}", b"x" * 1000)))
    assert store.handle(GetResponse("", "light", "only", with_history=True)).stored == small
    assert store.handle(GetResponse("", "heavy", "99")).stored
    for tenant, id in (("heavy", "only"), ("light", "99"), ("heavy", "90")):
        assert not store.handle(GetResponse("", tenant, id)).stored


def test_a_response_that_is_evicted_at_once_is_reported_as_not_kept():
    store, sizes = ResponseStore(10_000), {"a": 4000, "b": 1000, "c": 5000, "d": 20_000}
    kept = [
        store.handle(PutResponse("", key, "id", StoredResponse(b"x" * n, b""))).saved
        for key, n in sizes.items()
    ]
    assert kept == [True, True, False, False]
