"""What `transformers` says, in fp32."""

import functools

import torch
import transformers


class Oracle:
    def __init__(self, model):
        config = transformers.AutoConfig.from_pretrained(model)
        self.text_only = config.get_text_config() is config and "vision_config" not in vars(config)
        if self.text_only:
            self.processor = transformers.AutoTokenizer.from_pretrained(model)
        else:
            self.processor = transformers.AutoProcessor.from_pretrained(model)
        architecture = getattr(transformers, config.architectures[0])
        # With sdpa, Gemma 2 loses its cap, and Phi-4's tower is causal unless an image is padded.
        eager = config.model_type in ("gemma2", "phi4_multimodal")
        options = {"attn_implementation": "eager"} if eager else {}
        self.model = architecture.from_pretrained(model, dtype=torch.float32, **options).eval()
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        if not self.processor.chat_template:  # Phi-4's processor loses it on loading
            self.processor.chat_template = self.tokenizer.chat_template

    def inputs(self, messages, **options):
        """`messages` hold decoded images, as `{"type": "image", "image": ...}`."""
        text = self.processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        )
        if self.text_only:
            return self.processor(text, return_tensors="pt", add_special_tokens=False)
        parts = [part for message in messages for part in message["content"]]
        if images := [part["image"] for part in parts if part["type"] == "image"]:
            options["images"] = [images]
        if sounds := [part["audio"] for part in parts if part["type"] == "audio"]:
            options |= {"audio": [samples for samples, _ in sounds], "sampling_rate": sounds[0][1]}
        if self.model.config.model_type.startswith(("qwen3", "qwen4")):  # or the marks may double
            text = text.replace("<|vision_start|><|video_pad|><|vision_end|>", "<|video_pad|>")
        return self.processor(text=[text], return_tensors="pt", **options)

    def greedy(self, messages, count, **options):
        """The prompt's ids, exactly `count` more, and the log-probability of each of those."""
        inputs = self.inputs(messages, **options)
        if "pixel_values" in inputs:  # Llama 4's are bf16
            inputs["pixel_values"] = inputs["pixel_values"].float()
        with torch.inference_mode():
            result = self.model.generate(
                **inputs,
                do_sample=False,
                max_new_tokens=count,
                eos_token_id=None,
                # 5.17 forgets the text so far where Phi-3 changes to its long rope.
                use_cache=self.model.config.model_type != "phi3",
                output_logits=True,
                return_dict_in_generate=True,
            )
        tokens = result.sequences[0, -count:].tolist()
        steps = torch.cat(result.logits).log_softmax(-1)
        return inputs["input_ids"][0].tolist(), tokens, steps[range(count), tokens].tolist()


@functools.lru_cache(maxsize=1)
def oracle(model):
    return Oracle(model)
