"""Dense attention masked to the blocks that a sparse engine chose, in plain torch."""

import json
from collections import defaultdict
from pathlib import Path

import safetensors.torch
import torch

from ucm.sparse.state import get_ucm_sparse

BLOCK = 32
_noted = defaultdict(dict)  # in a worker: by request, then by position and layer


def start_noting(worker):
    """Has the worker note which blocks each token attends to. One that is computed again after a
    preemption is dense then, so each sequence has its own notes."""
    method = get_ucm_sparse()
    selector = method._selector
    shorten = selector.shorten

    def shorten_and_note(layer, queries, metadata):
        shorten(layer, queries, metadata)
        if (source := selector._sources[layer]) is None:
            return
        for request in selector._batch:
            token, slots, (first, end, _) = request.token, request.slots, request.current.budget
            chosen = [
                block if block >= 0 else int(slots.holders[layer][slots.block_ids == ~block][0])
                for block in request.current.chosen[source].tolist()
            ]
            blocks = [*range(first), *sorted(chosen), *range(end, -(-token.length // BLOCK))]
            sequences = _noted[token.request_id.partition("-")[0]]
            if not request.has_failed:
                sequences.setdefault(token.sequence, {})[token.length - 1, layer] = blocks

    selector.shorten = shorten_and_note


def notes_of(worker, request_id):
    """As text, which vLLM passes between its processes unchanged."""
    sequences = _noted.pop(request_id, {}).values()
    return json.dumps(
        [[[*place, blocks] for place, blocks in sequence.items()] for sequence in sequences]
    )


def read_notes(texts):
    """For each sequence, for each rank, the blocks by position and layer."""
    return [
        [{(position, layer): blocks for position, layer, blocks in sequence} for sequence in ranks]
        for ranks in zip(*map(json.loads, texts), strict=True)
    ]


def mask_of(length, layer, heads, ranks):
    ranks = ranks or [{}]
    mask = torch.ones(len(ranks), length, length, dtype=torch.bool).tril()
    blocks = torch.arange(length) // BLOCK
    for rank, notes in enumerate(ranks):
        for (position, noted_layer), attended in notes.items():
            if noted_layer == layer and position < length:
                mask[rank, position] &= torch.isin(blocks, torch.tensor(attended))
    return mask.repeat_interleave(heads // len(ranks), 0)


class Reference:
    """A generated Llama."""

    def __init__(self, folder):
        self._weights = safetensors.torch.load_file(Path(folder, "model.safetensors"))
        self._config = json.loads(Path(folder, "config.json").read_text())

    def logprobs(self, tokens, ranks=()):
        """Of the token after each. `ranks` has each one's blocks by position and layer."""
        hidden = self._weights["model.embed_tokens.weight"][tokens]
        for layer in range(self._config["num_hidden_layers"]):
            name = f"model.layers.{layer}"
            normed = self._norm(hidden, f"{name}.input_layernorm")
            mask = mask_of(len(tokens), layer, self._config["num_attention_heads"], ranks)
            hidden = hidden + self._attend(normed, f"{name}.self_attn", mask)
            normed = self._norm(hidden, f"{name}.post_attention_layernorm")
            gate, up = (self._linear(normed, f"{name}.mlp.{each}_proj") for each in ("gate", "up"))
            gated = torch.nn.functional.silu(gate) * up
            hidden = hidden + self._linear(gated, f"{name}.mlp.down_proj")
        return self._linear(self._norm(hidden, "model.norm"), "lm_head").log_softmax(-1)

    def _linear(self, inputs, name):
        return inputs @ self._weights[f"{name}.weight"].T

    def _norm(self, inputs, name):
        weight, epsilon = self._weights[f"{name}.weight"], self._config["rms_norm_eps"]
        return torch.nn.functional.rms_norm(inputs, weight.shape, weight, epsilon)

    def _attend(self, inputs, name, mask):
        size = self._config["head_dim"]
        query, key, value = (
            self._linear(inputs, f"{name}.{each}_proj").unflatten(1, (-1, size)).transpose(0, 1)
            for each in "qkv"
        )
        speeds = self._config["rope_parameters"]["rope_theta"] ** (-torch.arange(0, size, 2) / size)
        angles = (torch.arange(len(inputs))[:, None] * speeds).repeat(1, 2)

        def rotated(heads):
            first, second = heads.chunk(2, -1)
            return heads * angles.cos() + torch.cat((-second, first), -1) * angles.sin()

        mixed = torch.nn.functional.scaled_dot_product_attention(
            rotated(query)[None], rotated(key)[None], value[None], mask, enable_gqa=True
        )
        return self._linear(mixed[0].transpose(0, 1).flatten(1), f"{name}.o_proj")
