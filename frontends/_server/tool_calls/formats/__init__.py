"""Each file is named for a `ModelInfo.tool_call_format`, and holds its `FORMAT`."""
