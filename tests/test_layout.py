from collections import Counter

from tests.support.server import ROOT


def test_no_folder_has_more_than_15_modules():
    paths = (path for top in ("pipeline", "bench", "tests") for path in (ROOT / top).rglob("*.py"))
    counts = Counter(path.parent for path in paths if "node_modules" not in path.parts)
    assert counts.most_common(1)[0][1] <= 15, counts.most_common(3)
