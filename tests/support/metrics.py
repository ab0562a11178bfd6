"""/metrics, read by Prometheus's own parser."""

from collections import Counter

from prometheus_client.parser import text_string_to_metric_families


class Scrape:
    """One reading of a server's /metrics."""

    def __init__(self, server):
        status, raw = server.request("GET", "/metrics")
        assert status == 200, raw
        self.families = list(text_string_to_metric_families(raw.decode()))
        self.samples = [sample for family in self.families for sample in family.samples]
        series = [(each.name, *sorted(each.labels.items())) for each in self.samples]
        assert len(series) == len(set(series))

    def __call__(self, name, **labels):
        """Returns the sum over the series that have these labels. At least one must exist."""
        name = name if ":" in name else f"pipeline_{name}"
        found = [x for x in self.samples if x.name == name and x.labels.items() >= labels.items()]
        assert found, (name, labels)
        return sum(each.value for each in found)

    def endings(self):
        ended = (x for x in self.samples if x.name == "pipeline_requests_total")
        counts = Counter()
        for each in ended:
            counts[each.labels["outcome"], each.labels["cause"]] += each.value
        return +counts

    def counters(self):
        families = (each for each in self.families if each.type in ("counter", "histogram"))
        samples = (sample for family in families for sample in family.samples)
        return {(x.name, *sorted(x.labels.items())): x.value for x in samples}
