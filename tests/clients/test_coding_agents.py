"""Codex CLI and Vercel's AI SDK, unmodified."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.server import ROOT, Launched
from tests.support.text.chat_formats import write_chat_format

HERE = Path(__file__).parent
PATCH = "*** Begin Patch\n*** Add File: note.txt\n+Written by the model.\n*** End Patch\n"


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


REPLIES = [
    {"when": "A note.txt", "say": "The note is there."},
    {"when": "total 42", "say": "The answer is 42."},
    {"when": "Write a note", "say": f"<think>A patch.</think>{call('apply_patch', input=PATCH)}"},
    {"when": "Work it out", "say": call("exec_command", cmd="echo total $((6 * 7))")},
]


@pytest.fixture(scope="module")
def server(smollm, tmp_path_factory):
    """Codex offers its custom tool only to a model whose name it knows."""
    folder = write_chat_format(tmp_path_factory.mktemp("codex"), smollm, "hermes")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 65536}))
    (script := folder / "script.json").write_text(json.dumps({"version": 1, "replies": REPLIES}))
    flags = ["--device", "fake", "--fake-script", script, "--served-model-name", "own", "gpt-5.5"]
    program = ROOT / ".venv/bin/python", ROOT / "launch.py"
    with Launched(folder, *flags, program=program) as launched:
        yield launched.ready()


def codex(server, folder, model, prompt):
    (home := folder / "home").mkdir()
    (home / "config.toml").write_text(
        f'model_provider = "local"\n[model_providers.local]\nname = "local"\n'
        f'base_url = "{server.url}/v1"\nwire_api = "responses"\n'
    )
    # Its own sandbox cannot start in a user namespace, and the script fixes what it runs.
    flags = ["--skip-git-repo-check", "--sandbox", "danger-full-access", "--model", model]
    run = subprocess.run(
        [HERE / "node_modules/.bin/codex", "exec", *flags, prompt],
        cwd=folder,
        env=os.environ | {"CODEX_HOME": str(home)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert run.returncode == 0, run.stderr
    return run.stdout.strip()


def test_codex_runs_a_command_and_reads_its_result(server, tmp_path):
    assert codex(server, tmp_path, "own", "Work it out") == "The answer is 42."


def test_codex_applies_a_patch_through_its_custom_tool(server, tmp_path):
    assert codex(server, tmp_path, "gpt-5.5", "Write a note") == "The note is there."
    assert (tmp_path / "note.txt").read_text() == "Written by the model.\n"


def test_the_ai_sdk_has_several_turns_with_reasoning_and_tools(agent):
    command = ["node", HERE / "ai_sdk.mjs", f"{agent.url}/v1", agent.key]
    expected = {
        "reasoning": ["A greeting.", "I need the tool."],
        "texts": ["Hello there!", "It is warm in Paris."],
        "calls": [{"city": "Paris"}],
    }
    assert json.loads(subprocess.check_output(command).splitlines()[-1]) == [expected] * 2
