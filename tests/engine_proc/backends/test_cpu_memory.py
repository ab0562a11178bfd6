from pipeline.engine_proc.backends.cpu.memory import CACHE_LINE, HUGE_PAGE, REGION, Arena


def test_large_tensors_start_at_staggered_page_offsets():
    arena = Arena()
    tensors = [arena.zeros(REGION // 4 + 3) for _ in range(8)]
    offsets = {tensor.data_ptr() % HUGE_PAGE for tensor in tensors}
    assert len(offsets) == 8
    assert not any(offset % CACHE_LINE for offset in offsets)
    assert not any(tensor[-1] for tensor in tensors)
