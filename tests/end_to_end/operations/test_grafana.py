"""The dashboard names only what the server has. tests/dashboards also runs its queries."""

import re
from collections import defaultdict

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.grafana import DASHBOARD, TARGETS, VARIABLES

MATCHER = r'(\w+)(=~|!~|!=|=)"([^"]*)"'
GROUPING = r"\bby \(([^)]*)\)"


@pytest.fixture(scope="module")
def served(fake):
    """Each metric's labels, and each label's values."""
    fake.text(prompt="Hi")
    metrics = defaultdict(lambda: defaultdict(set))
    for family in text_string_to_metric_families(fake.request("GET", "/metrics")[1].decode()):
        for sample in family.samples:
            labels = metrics[sample.name]
            for label, value in sample.labels.items():
                labels[label].add(value)
    return dict(metrics)


def selectors(query):
    """Any word that is not a function, a label or a range is taken for a metric."""
    bare = re.sub(rf"\w+ {GROUPING}|\[.*?\]|\w+\(", " ", query)
    return re.findall(r"([A-Za-z_][\w:]*)(?:\{(.*?)\})?", bare)


def test_every_metric_and_label_exists(served):
    assert TARGETS
    for title, target in TARGETS:
        query = target["expr"]
        grouped = set(re.findall(r"\w+", " ".join(re.findall(GROUPING, query))))
        assert set(re.findall(r"\{\{(\w+)\}\}", target["legendFormat"])) <= grouped, title
        assert selectors(query), title
        for metric, matchers in selectors(query):
            assert metric in served, title
            assert grouped <= served[metric].keys(), title
            for label, operator, value in re.findall(MATCHER, matchers):
                assert label in served[metric], title
                assert "~" in operator or value in served[metric][label], title


def test_the_model_variable_lists_the_models(served, fake):
    query = VARIABLES["model"]["query"]
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", query).groups()
    assert served[metric][label] == {fake.name}


def test_panels_use_the_chosen_source_and_do_not_overlap():
    panels, cells = DASHBOARD["panels"], []
    assert len({panel["id"] for panel in panels}) == len(panels)
    for panel in panels:
        assert panel["type"] == "row" or panel["datasource"]["uid"] == "${datasource}"
        x, y, width, height = (panel["gridPos"][key] for key in "xywh")
        assert x + width <= 24
        cells += [(x + right, y + down) for right in range(width) for down in range(height)]
    assert len(set(cells)) == len(cells)
