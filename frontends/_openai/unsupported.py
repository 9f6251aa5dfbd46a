"""Lists the fields of other servers that would change the answer here, and so are refused.

A field is still accepted with a neutral value, which asks for nothing. A route that does support
one of these has it among its own fields, which take precedence.
"""

from types import MappingProxyType

from engine import Unsupported

_NEUTRAL_IF_FALSE = (
    "background",
    "continue_final_message",
    "early_stopping",
    "echo",
    "late_chunking",
    "no_stop_trim",
    "return_prompt_text",
    "return_token_ids",
    "return_token_offsets",
    "return_token_strs",
    "return_tokens_as_token_ids",
    "stream",
    "use_beam_search",
    "watermarking",
)
_NEUTRAL_IF_TRUE = ("add_generation_prompt", "do_sample", "return_mm_kwargs")
_NEUTRAL_IF_ZERO = (
    "dry_multiplier",
    "dynatemp_range",
    "epsilon_cutoff",
    "eta_cutoff",
    "max_tokens_per_doc",
    "max_tokens_per_query",
    "mirostat",
    "n_probs",
    "routed_experts_prompt_start",
    "top_a",
    "top_logprobs",
    "top_n_sigma",
    "xtc_probability",
)
_NEUTRAL_IF_ONE = ("best_of", "length_penalty", "num_beams", "tfs_z", "typical_p")
_NEVER_NEUTRAL = (
    "audio",
    "bad_words_ids",
    "begin_suppress_tokens",
    "chat_template",
    "custom_logit_processor",
    "dimensions",
    "documents",
    "ebnf",
    "functions",
    "image_data",
    "images",
    "input",
    "input_type",
    "instructions",
    "keep_last_images",
    "kv_transfer_params",
    "logits_processors",
    "logprob_token_ids",
    "lora_path",
    "lora_request",
    "messages",
    "multi_modal_data",
    "prompt",
    "prompt_embeds",
    "rank_fields",
    "stop_regex",
    "structural_tag",
    "suffix",
    "suppress_tokens",
    "system",
    "task",
    "text",
    "tools",
)


def use_instead(alternative: str, *neutral: object) -> Unsupported:
    """Return the refusal of a field, with a message that recommends `alternative`."""
    return Unsupported(neutral, f"this parameter is not supported; use {alternative}")


UNSUPPORTED_FIELDS = MappingProxyType(
    {
        **dict.fromkeys(_NEUTRAL_IF_FALSE, Unsupported((False,))),
        **dict.fromkeys(_NEUTRAL_IF_TRUE, Unsupported((True,))),
        **dict.fromkeys(_NEUTRAL_IF_ZERO, Unsupported((0,))),
        **dict.fromkeys(_NEUTRAL_IF_ONE, Unsupported((1,))),
        **dict.fromkeys(_NEVER_NEUTRAL, Unsupported()),
        **dict.fromkeys(
            (
                "max_completion_tokens",
                "max_new_tokens",
                "max_output_tokens",
                "n_predict",
                "num_predict",
            ),
            use_instead("max_tokens"),
        ),
        **dict.fromkeys(("enable_thinking", "think", "thinking"), use_instead("reasoning_effort")),
        **dict.fromkeys(
            ("reasoning_budget", "thinking_budget"), use_instead("thinking_token_budget", -1)
        ),
        **dict.fromkeys(("max_pixels", "min_pixels"), use_instead("mm_processor_kwargs")),
        **dict.fromkeys(("stop_sequences", "stop_strings", "stops"), use_instead("stop")),
        "extra_body": use_instead("its fields at the top of the request"),
        "format": use_instead("response_format"),
        "modalities": Unsupported((["text"],)),
        "output_dimension": use_instead("dimensions"),
        "prompt_name": use_instead("instruction"),
        "repeat_penalty": use_instead("repetition_penalty", 1),
        "tool_choice": Unsupported(("auto", "none")),
        "truncation": Unsupported(("disabled",)),
    }
)
