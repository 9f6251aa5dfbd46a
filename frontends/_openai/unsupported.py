"""Lists the fields of other servers that would change the answer here, and so are refused.

A route that does support one of these has it among its own fields, which come first.
"""

from types import MappingProxyType

from engine import Unsupported

_OFF = (
    *("background", "continue_final_message", "early_stopping", "echo", "late_chunking"),
    *("return_prompt_text", "return_token_ids", "return_token_offsets", "return_token_strs"),
    *("return_tokens_as_token_ids", "stream", "use_beam_search", "watermarking"),
)
_ON = ("add_generation_prompt", "do_sample", "return_mm_kwargs")
_ZERO = (
    *("dry_multiplier", "dynatemp_range", "epsilon_cutoff", "eta_cutoff", "max_tokens_per_doc"),
    *("max_tokens_per_query", "mirostat", "n_probs", "routed_experts_prompt_start", "top_a"),
    *("top_logprobs", "top_n_sigma", "xtc_probability"),
)
_ONE = ("best_of", "length_penalty", "num_beams", "tfs_z", "typical_p")
_ANY_VALUE = (
    *("audio", "chat_template", "documents", "ebnf", "functions", "image_data", "images", "input"),
    *("input_type", "instructions", "kv_transfer_params", "logits_processors", "logprob_token_ids"),
    *("lora_path", "lora_request", "messages", "multi_modal_data", "prompt", "prompt_embeds"),
    *("dimensions", "rank_fields", "structural_tag", "suffix", "system", "task", "text", "tools"),
)


def instead(cure: str, *neutral: object) -> Unsupported:
    return Unsupported(neutral, f"this parameter is not supported; use {cure}")


UNSUPPORTED_FIELDS = MappingProxyType(
    {
        **dict.fromkeys(_OFF, Unsupported((False,))),
        **dict.fromkeys(_ON, Unsupported((True,))),
        **dict.fromkeys(_ZERO, Unsupported((0,))),
        **dict.fromkeys(_ONE, Unsupported((1,))),
        **dict.fromkeys(_ANY_VALUE, Unsupported()),
        **dict.fromkeys(
            ("max_completion_tokens", "max_new_tokens", "max_output_tokens", "n_predict"),
            instead("max_tokens"),
        ),
        **dict.fromkeys(("enable_thinking", "think", "thinking"), instead("reasoning_effort")),
        "extra_body": instead("its fields at the top of the request"),
        "modalities": Unsupported((["text"],)),
        "repeat_penalty": instead("repetition_penalty", 1),
        "stop_sequences": instead("stop"),
        "truncation": Unsupported(("disabled",)),
    }
)
