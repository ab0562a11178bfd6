"""An OpenAI-compatible LLM server made of four processes. Start at docs/architecture.md."""

VERSION = "0.1.0.dev0"
