"""The metrics and the dashboard's queries, checked by Prometheus itself."""

import json
import math
import re
import subprocess
from contextlib import closing, suppress
from urllib.parse import urlencode

import pytest

from tests.support.grafana import TARGETS, VARIABLES
from tests.support.server import COMPLETIONS, Launched, Remote, eventually, free_port

KEY = "sk-scraper"
# The fake device has no static shapes, so this panel is 0 / 0.
UNDEFINED = {"Padding"}


@pytest.fixture(scope="module")
def server(smollm, tmp_path_factory):
    script = tmp_path_factory.mktemp("script") / "script.json"
    script.write_text(json.dumps({"version": 1, "replies": [{"say": " one two three" * 8}]}))
    flags = ["--device", "fake", "--fake-step-ms", 1, "--fake-script", script]
    flags += ["--speculative", "ngram", "--served-model-name", "small", "--api-key", KEY]
    with Launched(smollm, *flags) as server:
        yield server.ready(KEY)


@pytest.fixture(scope="module")
def prometheus(program, server, tmp_path_factory):
    folder, address = tmp_path_factory.mktemp("prometheus"), f"127.0.0.1:{free_port()}"
    job = {
        "job_name": "neuron-pipeline",
        "scrape_interval": "250ms",
        "authorization": {"credentials": KEY},
        "static_configs": [{"targets": [server.url.removeprefix("http://")]}],
    }
    (folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    command = [program("prometheus"), "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    process = subprocess.Popen([*command, f"--web.listen-address={address}"], cwd=folder)

    def scraping():
        assert process.poll() is None
        with suppress(ConnectionError):
            return remote.request("GET", "/-/ready")[0] == 200 and evaluate(remote, "up == 1")

    try:
        with closing(Remote(f"http://{address}")) as remote:
            eventually(scraping)
            yield remote
    finally:
        process.kill()
        process.wait()


def evaluate(prometheus, query):
    results = prometheus.get(f"/api/v1/query?{urlencode({'query': query})}")["data"]["result"]
    return [float(each["value"][1]) for each in results]


def traffic(server):
    server.text(prompt=" one two three" * 20, max_tokens=40)
    assert server.request("POST", COMPLETIONS, {"prompt": "Hi", "max_tokens": -1})[0] == 400


def test_promtool_passes_the_pipeline_metrics(program, server):
    traffic(server)
    text = server.request("GET", "/metrics")[1].decode()
    # Gateways expect the colons in vLLM's names.
    without_vllm_names = re.sub(r"(?m)^(# \w+ )?vllm:.*\n", "", text)
    assert "pipeline_first_token_seconds_bucket" in without_vllm_names
    command = [program("promtool"), "check", "metrics"]
    checked = subprocess.run(command, input=without_vllm_names, capture_output=True, text=True)
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")


@pytest.mark.parametrize("model", [VARIABLES["model"]["allValue"], "small"])
def test_every_query_gives_data(prometheus, server, model):
    def has_data(title, query):
        query = re.sub(r"\$__rate_interval|\$__range", "1m", query).replace("$model", model)
        values = evaluate(prometheus, query)
        return values and (title in UNDEFINED or all(map(math.isfinite, values)))

    def empty_panels():
        traffic(server)
        return [title for title, target in TARGETS if not has_data(title, target["expr"])]

    with suppress(AssertionError):  # the next line says which
        eventually(lambda: not empty_panels(), 15)
    assert empty_panels() == []
