"""Phi-3-V, from `transformers`' CLIP and Phi-3, in the plainest way and in fp32."""

import json
import math
import re

import torch
from PIL import Image, ImageOps
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torchvision.transforms.functional import normalize, to_tensor
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from bench.checkpoints.tiny_phi import phi3_v_modules


def preprocessed(image, most):
    """The overview, the crops and blank ones up to `most`; and the crops' height and width."""
    turn = Image.Transpose.TRANSPOSE
    wide = image.transpose(turn) if image.width < image.height else image
    ratio, across = wide.width / wide.height, most
    while across * math.ceil(across / ratio) > most:
        across -= 1
    wide = wide.resize((across * 336, int(across * 336 / ratio)), Image.Resampling.BILINEAR)
    spare = -wide.height % 336
    wide = ImageOps.expand(wide, (0, spare // 2, 0, spare - spare // 2), "white")
    page = wide.transpose(turn) if image.width < image.height else wide
    floats = normalize(to_tensor(page), OPENAI_CLIP_MEAN, OPENAI_CLIP_STD)
    crops = [torch.nn.functional.interpolate(floats[None], (336, 336), mode="bicubic")[0]]
    crops += [crop for row in floats.split(336, 1) for crop in row.split(336, 2)]
    crops += [torch.zeros(3, 336, 336)] * (1 + most - len(crops))
    return torch.stack(crops), [page.height, page.width]


class Phi3VOracle:
    def __init__(self, folder):
        self.model = phi3_v_modules(json.loads((folder / "config.json").read_text())).float()
        self.model.load_state_dict(load_file(folder / "model.safetensors"))
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def embeddings(self, pixels, size):
        own = self.model.model.vision_embed_tokens
        states = own.img_processor.vision_model(pixels, output_hidden_states=True).hidden_states
        patches = states[-2][:, 1:].unflatten(1, (24, 24))

        def read(crops, rows, columns):
            for y in range(0, 24 * rows, 2):
                for x in range(0, 24 * columns, 2):
                    crop = crops[y // 24 * columns + x // 24]
                    yield crop[y % 24 : y % 24 + 2, x % 24 : x % 24 + 2].flatten()
                yield own.sub_GN.flatten()

        detail = read(patches[1:], size[0] // 336, size[1] // 336)
        return own.img_projection(
            torch.stack([*detail, own.glb_GN.flatten(), *read(patches, 1, 1)])
        )

    @torch.inference_mode()
    def greedy(self, text, images, count, crops=4):
        """Each piece of text between the tags is tokenised by itself, with its start token."""
        ids, rows, table = [], [], self.model.get_input_embeddings()
        for index, piece in enumerate(re.split(r"<\|image_\d+\|>", text)):
            if index:
                rows.append(self.embeddings(*preprocessed(images[index - 1], crops)))
                ids += [self.tokenizer.token_to_id("<|image|>")] * len(rows[-1])
            ids += (own := self.tokenizer.encode(piece).ids)
            rows.append(table(torch.tensor(own)))
        tokens, logprobs = [], []
        for _ in range(count):
            logits = self.model(inputs_embeds=torch.cat(rows)[None], logits_to_keep=1).logits
            logprob, token = logits[0, -1].log_softmax(-1).max(-1)
            tokens.append(int(token))
            logprobs.append(float(logprob))
            rows.append(table(token[None]))
        return ids, tokens, logprobs
