"""The published models that the benchmarks download."""

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# This text model is of the same kind as SmolVLM's decoder, and is better at prose.
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DOCLING = "ibm-granite/granite-docling-258M"
