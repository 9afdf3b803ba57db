"""A generated model with a real tokenizer and chat template, and its answers without vLLM."""

import torch
import transformers

from harness.models import make_model
from harness.server import SMALL_MODEL


def make_chat_model(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL_MODEL)
    make_model(folder, vocab_size=len(tokenizer), max_position_embeddings=8192)
    tokenizer.save_pretrained(folder)
    return folder


def greedy_tokens(folder, prompt_tokens, count):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = torch.tensor([prompt_tokens])
    tokens = model.generate(tokens, do_sample=False, max_new_tokens=count, eos_token_id=None)
    return tokens[0, len(prompt_tokens) :].tolist()
