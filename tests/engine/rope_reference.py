"""Blend and ReRoPE by their definitions, on transformers' own models.

Nothing here moves a key: a chunk is computed alone at the very positions that it has in the prompt.
"""

import math
import sys

import torch
import transformers

from tests.engine.masked import mask_of


def _attention(module, queries, keys, values, _, scaling, *, logits_of, ranks, **__):
    """`logits_of` gets a layer's number and its tensors, and may change its values."""
    group = queries.shape[1] // keys.shape[1]
    keys, values = (each.repeat_interleave(group, 1) for each in (keys, values))
    logits = logits_of(module.layer_idx, queries, keys, values) * scaling
    mask = mask_of(logits.shape[-1], module.layer_idx, logits.shape[1], ranks)
    return (logits.masked_fill(~mask, -torch.inf).softmax(-1) @ values).transpose(1, 2), None


transformers.AttentionInterface.register("by_definition", _attention)


class Reference:
    """Each method gives the logprobs of the token after each."""

    def __init__(self, folder):
        self._model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, attn_implementation="by_definition"
        ).requires_grad_(False)

    def _run(self, tokens, positions, logits_of, ranks=()):
        output = self._model(
            torch.tensor([tokens]),
            position_ids=torch.tensor([list(positions)]),
            use_cache=False,
            logits_of=logits_of,
            ranks=ranks,
        )
        return output.logits[0].log_softmax(-1)

    def dense(self, tokens):
        return self.blend(tokens, [], 0)

    def blend(self, tokens, chunks, ratio, *, prefix=0, check_layer=1, ranks=()):
        """`chunks` are the ranges that are reused, but for what lies in the true `prefix`."""
        stored, is_kept = {}, torch.zeros(len(tokens), dtype=torch.bool)
        for chunk in chunks:
            is_kept[max(prefix, chunk.start) : chunk.stop] = True

            def store(layer, queries, keys, values, chunk=chunk):
                whole = (2, *keys.shape[:2], len(tokens), keys.shape[3])
                both = stored.setdefault(layer, torch.zeros(whole))
                both[..., chunk.start : chunk.stop, :] = torch.stack((keys, values))
                return queries @ keys.mT

            self._run(tokens[chunk.start : chunk.stop], chunk, store)

        def mix(layer, queries, keys, values):
            if chunks and layer == check_layer:
                changes = (keys - stored[layer][0]).abs().sum((0, 1, 3)) * torch.arange(len(tokens))
                for chunk in chunks:
                    changes[chunk[-2:]] = torch.inf
                ranked = sorted(
                    is_kept.nonzero()[:, 0].tolist(), key=lambda at: (-changes[at], -at)
                )
                is_kept[ranked[: math.floor(ratio * len(ranked) + 1e-9)]] = False
            elif chunks and layer > check_layer:
                keys[:, :, is_kept], values[:, :, is_kept] = stored[layer][..., is_kept, :]
            return queries @ keys.mT

        return self._run(tokens, range(len(tokens)), mix, ranks)

    def rerope(self, tokens, window, training_length=None):
        """With a `training_length`, queries are scaled by log n."""
        places = torch.arange(len(tokens))
        rotate = sys.modules[type(self._model).__module__].apply_rotary_pos_emb

        def at(vectors, positions):
            return rotate(
                vectors, vectors, *self._model.model.rotary_emb(vectors, positions[None])
            )[0]

        def capped(_, queries, keys, values):
            if training_length:
                scales = ((places + 1).log() / math.log(training_length)).clamp(min=1)
                queries = queries * scales[:, None]
            near = at(queries, places) @ at(keys, places).mT
            far = at(queries, places * 0 + window) @ keys.mT
            return torch.where(places[:, None] - places < window, near, far)

        return self._run(tokens, [0] * len(tokens), capped)


def error_of(logprobs_of, prompt, answer):
    expected = logprobs_of(prompt + answer.tokens[:-1])[len(prompt) - 1 :]
    pairs = zip(expected, answer.tokens, answer.logprobs, strict=True)
    return max(abs(row[token].item() - logprob) for row, token, logprob in pairs)
