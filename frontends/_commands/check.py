"""Implements `foveal check`, which compares a short reply with that of `transformers`.

Both run on the same weights, one after the other. It runs on the event loop, and blocks it while
`transformers` computes.
"""

import gc
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageDraw

from engine import (
    Engine,
    ModelInfo,
    Output,
    SamplingParams,
    Settings,
    StartupError,
    convert_layout,
    summarise,
)

_NUM_TOKENS = 16
_NUM_TOP_LOGPROBS = 5
_EXACT_TOLERANCE = 0.001
# Low-precision arithmetic rounds at different places in the two, and int8 changes the weights. With
# a quantised checkpoint, `transformers` may round the activations too.
_ROUNDED_TOLERANCE = 0.5


class _Reference(NamedTuple):
    """Holds what `transformers` computes when it is made to give the engine's reply."""

    prompt_token_ids: list[int]
    logprobs: Any  # This is a tensor of [tokens of the reply, vocabulary].
    is_quantised: bool


def dtype_to_check(settings: Settings) -> str:
    """Return the dtype to run in. On a CPU, `auto` means fp32, as bf16 would hide small faults."""
    import torch

    is_on_cpu = settings.device == "cpu" or not torch.cuda.is_available()
    return "float32" if is_on_cpu and settings.dtype == "auto" else settings.dtype


async def check(engine: Engine) -> int:
    """Print how far the engine's logprobs are from the reference, and return the exit code."""
    if engine.settings.quantization == "int4":
        raise StartupError(
            "quantization: int4 changes the weights too much for a comparison with transformers, "
            "which loads them as they are; check the model without it"
        )
    params = SamplingParams(
        max_tokens=_NUM_TOKENS,
        temperature=0,
        repetition_penalty=1,
        ignore_eos=True,
        logprobs=_NUM_TOP_LOGPROBS,
    )
    async with engine:
        info = engine.info
        assert info is not None
        chat = _sample_chat(info)
        tokenized = await engine.tokenize(chat)
        prompt = list(tokenized.token_ids)
        output = await engine.generate(chat, params)
    gc.collect()  # The engine's weights must be freed before `transformers` loads its own.
    reference = _run_transformers(info, chat, output.token_ids)

    print(f"{info.model_type}, {info.dtype} on {info.device}: {output.text!r}")
    if prompt != reference.prompt_token_ids:
        print(f"DIFFERENT: the prompt of {len(prompt)} tokens is not transformers' own")
        return 1
    is_rounded = info.dtype != "float32" or engine.settings.quantization or reference.is_quantised
    tolerance = _ROUNDED_TOLERANCE if is_rounded else _EXACT_TOLERANCE
    return _compare_logprobs(output, reference, tolerance)


def _sample_chat(info: ModelInfo) -> list[Any]:
    """Return a question about two images, or one without any for a model that takes none."""
    if "image" in info.placeholder_token_ids:
        content = [
            _image_part((360, 240), "red", "Seven"),
            _image_part((200, 330), "blue", "Tea"),
            {"type": "text", "text": "How do these pictures differ?"},
        ]
    else:
        content = [{"type": "text", "text": "Why is the sky blue?"}]
    return [{"role": "user", "content": content}]


def _image_part(size: tuple[int, int], colour: str, word: str) -> dict[str, Any]:
    image = Image.linear_gradient("L").resize(size).convert("RGB")
    draw = ImageDraw.Draw(image)
    draw.ellipse((20, 20, 140, 140), colour)
    draw.text((30, 150), word, "yellow", font_size=40)
    return {"type": "image", "image": image}


def _compare_logprobs(output: Output, reference: _Reference, tolerance: float) -> int:
    """Print how the reply's logprobs differ from the reference, and return the exit code."""
    differences = []
    num_same_tokens = 0
    for sampled, expected in zip(output.logprobs or (), reference.logprobs, strict=True):
        for candidate in (sampled, *sampled.top):
            differences.append(abs(candidate.logprob - float(expected[candidate.token_id])))
        if int(expected.argmax()) == sampled.token_id:
            num_same_tokens += 1

    print(f"{num_same_tokens} of {len(reference.logprobs)} tokens are transformers' first choice")
    print(f"The largest difference of a log-probability is {max(differences):.2g}")
    if all(difference <= tolerance for difference in differences):
        print(f"It agrees, within {tolerance}")
        return 0
    print(f"DIFFERENT: that is over {tolerance}")
    return 1


def _run_transformers(info: ModelInfo, chat: list[Any], reply: list[int]) -> _Reference:
    """Make `transformers` give the same reply to the chat, and return what it computes."""
    import torch
    import transformers

    if info.model_type not in transformers.CONFIG_MAPPING:
        raise StartupError(f"model: transformers has no {info.model_type!r} to compare it with")
    if Path(info.folder, "vision-lora").exists():
        raise StartupError("model: transformers would leave out its vision-lora, and so differ")
    converted = convert_layout(info.folder)
    if converted:
        config = converted.config
        published, _ = transformers.PreTrainedConfig.get_config_dict(info.folder)
        if published.get("quantization_config"):
            raise StartupError("model: transformers cannot read quantised weights in this layout")
    else:
        config = transformers.AutoConfig.from_pretrained(info.folder, trust_remote_code=False)
    quant_config = getattr(config, "quantization_config", None) or {}
    is_modelopt = "quant_algo" in quant_config or Path(info.folder, "hf_quant_config.json").exists()
    if is_modelopt:
        raise StartupError("model: transformers cannot read ModelOpt's weights to compare with")
    dtype = getattr(torch, info.dtype)
    if converted:
        model_class: Any = transformers.AutoModelForImageTextToText
        model = model_class.from_pretrained(
            info.folder, config=config, dtype=dtype, trust_remote_code=False
        )
        processor = converted.processor
    else:
        model, processor = _load_transformers(info, config, dtype)
    inputs = _model_inputs(info, processor, chat, dtype)
    prompt = inputs["input_ids"][0].tolist()

    def allow_only_the_reply(_batch_index: int, token_ids: Any) -> list[int]:
        return [reply[len(token_ids) - len(prompt)]]

    with torch.inference_mode():
        result = model.to(info.device).generate(
            **inputs,
            do_sample=False,
            num_beams=1,
            max_new_tokens=len(reply),
            eos_token_id=None,
            use_cache=True,
            prefix_allowed_tokens_fn=allow_only_the_reply,
            output_logits=True,
            return_dict_in_generate=True,
        )
    return _Reference(
        prompt_token_ids=prompt,
        logprobs=torch.cat(result.logits).float().log_softmax(-1).cpu(),
        is_quantised=bool(quant_config),
    )


def _load_transformers(info: ModelInfo, config: Any, dtype: Any) -> tuple[Any, Any]:
    """Return the model and its processor, which for a text model is its tokenizer."""
    import transformers

    model_class: Any = transformers.AutoModelForImageTextToText
    processor_class: Any = transformers.AutoProcessor
    if not info.placeholder_token_ids:
        model_class = transformers.AutoModelForCausalLM
        processor_class = transformers.AutoTokenizer
    elif type(config) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        model_class = transformers.AutoModelForMultimodalLM
    try:
        model = model_class.from_pretrained(info.folder, dtype=dtype, trust_remote_code=False)
    except ImportError as error:  # It needs another package for each quantised format.
        raise StartupError(f"model: transformers cannot load it: {summarise(error)}") from None
    processor = processor_class.from_pretrained(info.folder, trust_remote_code=False)
    return model, processor


def _model_inputs(info: ModelInfo, processor: Any, chat: list[Any], dtype: Any) -> dict[str, Any]:
    """Return the tensors that the processor makes of the chat, on the model's device."""
    *image_parts, question = chat[0]["content"]
    is_text_model = not info.placeholder_token_ids
    if is_text_model:
        chat = [{"role": "user", "content": question["text"]}]
    tokenizer = getattr(processor, "tokenizer", processor)
    processor.chat_template = processor.chat_template or tokenizer.chat_template
    text = processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)

    options: dict[str, Any] = {}
    if image_parts:
        options["images"] = [part["image"] for part in image_parts]
    starts_with_bos = tokenizer.bos_token and text.startswith(tokenizer.bos_token)
    if is_text_model or starts_with_bos:
        options["add_special_tokens"] = False
    inputs = processor(text=[text], return_tensors="pt", **options)
    return {name: _to_device(value, info.device, dtype) for name, value in inputs.items()}


def _to_device(value: Any, device: str, dtype: Any) -> Any:
    """Move a tensor. Some processors also give lists of sizes, which stay as they are."""
    if isinstance(value, list):
        return value
    return value.to(device, dtype if value.is_floating_point() else None)
