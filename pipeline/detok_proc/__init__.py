"""The detokenizer process: ids to text, stop strings, and parsing of reasoning and tool calls."""
