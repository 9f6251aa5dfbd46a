"""From a data URI, a path or a URL to bytes, under the policy."""
