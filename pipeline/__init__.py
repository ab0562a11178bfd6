"""An OpenAI-compatible LLM server with a process for each stage. Start at docs/architecture.md."""

VERSION = "0.1.0.dev0"
