"""What the server prints when it is ready."""

import json
import shlex

from pipeline.checkpoint.model import Model


def banner(url: str, model: Model, needs_key: bool) -> str:
    body: dict[str, object] = {"model": model.names[0]}
    if model.chat_template:
        route = "chat/completions"
        body["messages"] = [{"role": "user", "content": "What is the capital of France?"}]
    else:
        route = "completions"
        body["prompt"] = "The capital of France is"
    key = '    -H "Authorization: Bearer $API_KEY" \\\n' if needs_key else ""
    return (
        f"Serving {model.names[0]} at {url}/v1\n\n"
        f"  curl {shlex.quote(f'{url}/v1/{route}')} -H 'Content-Type: application/json' \\\n"
        f"{key}    -d {shlex.quote(json.dumps(body))}\n"
    )
