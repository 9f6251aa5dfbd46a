"""Each module is named for a `ModelInfo.tool_call_format`, and defines it as `FORMAT`."""
