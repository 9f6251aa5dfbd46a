"""Reading the bytes of a data URI, a path or a URL, within the policy's limits."""
