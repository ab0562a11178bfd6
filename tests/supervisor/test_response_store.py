from pipeline.messages.control import Keep, Recall, Stored
from pipeline.supervisor.response_store import Store


def test_the_store_is_bounded_private_and_spares_a_light_key():
    store, small = Store(10_000), Stored(b"{}", b"[]")
    store.answer(Keep("", "light", "mine", small))
    for n in range(100):
        store.answer(Keep("", "heavy", str(n), Stored(b"{}", b"x" * 1000)))
    assert store.answer(Recall("", "light", "mine", with_history=True)).stored == small
    assert store.answer(Recall("", "heavy", "99")).stored
    for tenant, id in (("heavy", "mine"), ("light", "99"), ("heavy", "90")):
        assert not store.answer(Recall("", tenant, id)).stored


def test_a_response_that_is_evicted_at_once_was_not_kept():
    store, sizes = Store(10_000), {"a": 4000, "b": 1000, "c": 5000, "d": 20_000}
    kept = [
        store.answer(Keep("", key, "id", Stored(b"x" * n, b""))).kept for key, n in sizes.items()
    ]
    assert kept == [True, True, False, False]
