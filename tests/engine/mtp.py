"""Qwen3.5's MTP head, which `transformers` lacks: weights for it, and its guesses."""

import copy
import json
import shutil

import torch
from safetensors.torch import save_file
from torch import nn

from tests.engine.oracle import Oracle


class Head(nn.Module):
    """From `transformers`' own layer and norm, wired as the published checkpoints' is."""

    def __init__(self, folder):
        super().__init__()
        self.oracle = Oracle(folder)
        model = self.oracle.model.model
        self.parts = (model, getattr(model, "language_model", model))  # not as submodules
        text, generator = self.parts[1], torch.Generator().manual_seed(1)
        self.layers = nn.ModuleList([copy.deepcopy(text.layers[2])])
        self.fc = nn.Linear(2 * text.config.hidden_size, text.config.hidden_size, bias=False)
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
            setattr(self, name, copy.deepcopy(text.norm))
        for weight in self.parameters():
            weight.data = torch.randn(weight.shape, generator=generator) / weight.shape[-1] ** 0.5

    def save(self, source, folder):
        """A copy of that checkpoint, with this head."""
        shutil.copytree(source, folder)
        own = {f"mtp.{name}": weight for name, weight in self.state_dict().items()}
        save_file(own, folder / "mtp.safetensors")
        index = json.loads((path := folder / "model.safetensors.index.json").read_text())
        index["weight_map"] |= dict.fromkeys(own, "mtp.safetensors")
        path.write_text(json.dumps(index))
        return folder

    @torch.inference_mode()
    def guesses(self, chat, reply):
        """By the position that each is for."""
        (model, text), inputs, seen = self.parts, dict(self.oracle.inputs(chat)), {}
        inputs["input_ids"] = torch.cat([inputs["input_ids"], torch.tensor([reply])], 1)
        del inputs["attention_mask"]
        if "mm_token_type_ids" in inputs:
            inputs["mm_token_type_ids"] = nn.functional.pad(
                inputs["mm_token_type_ids"], (0, len(reply))
            )

        def catch(layer, given, named):
            seen.update(tokens=given[0], rope=named["position_embeddings"])

        with text.layers[0].register_forward_pre_hook(catch, with_kwargs=True):
            states = model(**inputs, use_cache=False).last_hidden_state
        joined = (
            self.pre_fc_norm_embedding(seen["tokens"][:, 1:]),
            self.pre_fc_norm_hidden(states[:, :-1]),
        )
        x = self.fc(torch.cat(joined, -1))
        mask = torch.full((1, 1, x.shape[1], x.shape[1]), -torch.inf).triu(1)
        x = self.layers[0](x, tuple(each[:, :-1] for each in seen["rope"]), mask)
        return dict(enumerate(self.oracle.model.lm_head(self.norm(x))[0].argmax(1).tolist(), 2))
