"""`foveal check`: a short reply about two pictures, beside `transformers`' on the same weights."""

import gc
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from engine import Engine, ModelInfo, SamplingParams, StartupError, summarise

_TOKENS, _ALTERNATIVES = 16, 5
# Narrow arithmetic rounds at other places in the two, and int8 changes the weights. With a
# quantised checkpoint, `transformers` may round the activations too.
_EXACT, _ROUNDED = 0.001, 0.5


def _picture(size: tuple[int, int], colour: str, word: str) -> dict[str, Any]:
    picture = Image.linear_gradient("L").resize(size).convert("RGB")
    draw = ImageDraw.Draw(picture)
    draw.ellipse((20, 20, 140, 140), colour)
    draw.text((30, 150), word, "yellow", font_size=40)
    return {"type": "image", "image": picture}


async def check(engine: Engine) -> int:
    """The engine lets go of the weights before `transformers` loads them."""
    async with engine:
        info, content = engine.info, []
        assert info is not None
        if "image" in info.placeholder_token_ids:
            content = [_picture((360, 240), "red", "Seven"), _picture((200, 330), "blue", "Tea")]
        question = "How do these pictures differ?" if content else "Why is the sky blue?"
        chat = [{"role": "user", "content": [*content, {"type": "text", "text": question}]}]
        plain = SamplingParams(
            max_tokens=_TOKENS,
            temperature=0,
            repetition_penalty=1,
            ignore_eos=True,
            logprobs=_ALTERNATIVES,
        )
        prompt = list((await engine.tokenize(chat)).token_ids)
        output = await engine.generate(chat, plain)
    gc.collect()
    their_prompt, theirs, quantised = _in_transformers(info, chat, output.token_ids)
    print(f"{info.model_type}, {info.dtype} on {info.device}: {output.text!r}")
    if prompt != their_prompt:
        print(f"DIFFERENT: the prompt of {len(prompt)} tokens is not transformers' own")
        return 1
    differences = [
        abs(each.logprob - float(row[each.token_id]))
        for token, row in zip(output.logprobs or (), theirs, strict=True)
        for each in (token, *token.top)
    ]
    same = sum(int(row.argmax()) == id_ for id_, row in zip(output.token_ids, theirs, strict=True))
    rounded = info.dtype != "float32" or engine.settings.quantization or quantised
    limit = _ROUNDED if rounded else _EXACT
    agrees = all(each <= limit for each in differences)
    print(f"{same} of {len(theirs)} tokens are transformers' first choice")
    print(f"The largest difference of a log-probability is {max(differences):.2g}")
    print(f"It agrees, within {limit}" if agrees else f"DIFFERENT: that is over {limit}")
    return int(not agrees)


def _in_transformers(
    info: ModelInfo, chat: list[Any], reply: list[int]
) -> tuple[list[int], Any, bool]:
    """Its prompt, its log-probabilities when made to give that reply, and if it is quantised."""
    import torch
    import transformers

    if info.model_type not in transformers.CONFIG_MAPPING:
        raise StartupError(f"model: transformers has no {info.model_type!r} to compare it with")
    if Path(info.folder, "vision-lora").exists():
        raise StartupError("model: transformers would leave out its vision-lora, and so differ")
    *parts, question = chat[0]["content"]
    config = transformers.AutoConfig.from_pretrained(info.folder, trust_remote_code=False)
    autos: list[Any] = [transformers.AutoModelForImageTextToText, transformers.AutoProcessor]
    if not info.placeholder_token_ids:
        autos = [transformers.AutoModelForCausalLM, transformers.AutoTokenizer]
        chat = [{"role": "user", "content": question["text"]}]
    elif type(config) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        autos[0] = transformers.AutoModelForMultimodalLM
    dtype = getattr(torch, info.dtype)
    try:
        model = autos[0].from_pretrained(info.folder, dtype=dtype, trust_remote_code=False)
    except ImportError as error:  # it needs another package for each quantised format
        raise StartupError(f"model: transformers cannot load it: {summarise(error)}") from None
    processor = autos[1].from_pretrained(info.folder, trust_remote_code=False)
    tokenizer = getattr(processor, "tokenizer", processor)
    processor.chat_template = processor.chat_template or tokenizer.chat_template

    text = processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    options: dict[str, Any] = {"images": [part["image"] for part in parts]} if parts else {}
    start = tokenizer.bos_token
    if not info.placeholder_token_ids or (start and text.startswith(start)):
        options["add_special_tokens"] = False
    inputs = processor(text=[text], return_tensors="pt", **options)
    inputs = {
        name: each.to(info.device, dtype if each.is_floating_point() else None)
        for name, each in inputs.items()
    }
    prompt = inputs["input_ids"][0].tolist()
    with torch.inference_mode():
        result = model.to(info.device).generate(
            **inputs,
            do_sample=False,
            num_beams=1,
            max_new_tokens=len(reply),
            eos_token_id=None,
            use_cache=True,
            prefix_allowed_tokens_fn=lambda _, ids: [reply[len(ids) - len(prompt)]],
            output_logits=True,
            return_dict_in_generate=True,
        )
    logprobs = torch.cat(result.logits).float().log_softmax(-1).cpu()
    return prompt, logprobs, bool(getattr(config, "quantization_config", None))
