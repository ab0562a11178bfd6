"""The manual's snippets, as they stand, and what the two command-line clients measure."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
_manual = (HERE.parents[1] / "docs/api.md").read_text().partition("\n## Clients\n")[2]
SNIPPETS = {
    name: (kind, code)
    for name, kind, code in re.findall(r"### (.+)\n\n```(\w+)\n([^`]+)```", _manual)
}


def snippet(name, server):
    return SNIPPETS[name][1].replace("http://127.0.0.1:8080", server.url)


def run(command, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "HF_DATASETS_CACHE": str(folder / "datasets")}
    done = subprocess.run(
        command, shell=True, cwd=folder, env=environment, text=True, capture_output=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_each_client_has_a_snippet():
    assert [kind for kind, _ in SNIPPETS.values()] == ["python", "js", *["python"] * 5, "sh", "sh"]


@pytest.mark.parametrize("name", [name for name, (kind, _) in SNIPPETS.items() if kind == "python"])
def test_in_python(real, name, capsys):
    exec(snippet(name, real), {})
    assert "Paris" in capsys.readouterr().out


def test_in_node(real):
    assert "Paris" in run(
        f"node --input-type=module -e {shlex.quote(snippet('openai for Node', real))}", HERE
    )


def test_guidellm(real, tmp_path):
    run(snippet("guidellm", real), tmp_path)
    [benchmark] = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert ([each["output_tokens"] for each in requests["successful"]], requests["errored"]) == (
        [8] * 4,
        [],
    )


def test_lm_eval_scores_as_with_its_transformers_back_end(real, smollm, tmp_path):
    shutil.copytree(HERE / "tasks", tmp_path / "tasks")
    reference = "lm_eval --model hf --device cpu --include_path tasks"
    reference += f" --model_args pretrained={smollm},dtype=float32"
    for name, command in (("ours", snippet("lm-eval", real).strip()), ("hf", reference)):
        command = command.replace("--tasks capitals ", "")
        run(
            f"{command} --tasks capitals,capitals_written --log_samples --output_path {name}",
            tmp_path,
        )

    def read(name, pattern):
        [path] = (tmp_path / name).rglob(pattern)
        return path.read_text()

    def answers(name, task):
        samples = map(json.loads, read(name, f"samples_{task}_2*").splitlines())
        return [each for sample in samples for each in sample["filtered_resps"]]

    ours, theirs = (json.loads(read(name, "results_*"))["results"] for name in ("ours", "hf"))
    assert ours == theirs
    assert 0 < ours["capitals"]["acc,none"] < 1
    assert answers("ours", "capitals_written") == answers("hf", "capitals_written")
    for (score, greedy), expected in zip(
        answers("ours", "capitals"), answers("hf", "capitals"), strict=True
    ):
        assert (float(score), greedy) == (pytest.approx(float(expected[0]), abs=1e-3), expected[1])
