"""Asks about the same documents in three orders. The later prompts reuse each one's KV.

python -m examples.blend
"""

import tempfile
import time
from pathlib import Path

from vllm import LLM, SamplingParams

from harness.server import SMALL_MODEL

SEPARATOR = "\n###\n"
OPENING = "Read these parts of a licence."
QUESTION = "Question: Which licence is this?\nAnswer:"


def main() -> None:
    text = " ".join((Path(__file__).parent.parent / "LICENSE").read_text().split())
    documents = [text[start : start + 1500].strip() for start in range(0, 9000, 1500)]
    with tempfile.TemporaryDirectory() as folder:
        store = {"storage_backends": folder, "cache_buffer_capacity_gb": 1}
        llm = LLM(
            SMALL_MODEL,
            dtype="float32",
            enforce_eager=True,
            kv_cache_memory_bytes=1 << 30,
            kv_transfer_config={
                "kv_connector": "UCMConnector",
                "kv_role": "kv_both",
                "kv_connector_extra_config": {
                    "ucm_connector_config": store,
                    "ucm_sparse_config": {"Blend": {"separator": SEPARATOR}},
                },
            },
        )
        # The second also waits while the chunks that the first missed are computed and stored.
        for order in ((0, 1, 2, 3, 4, 5), (5, 4, 3, 2, 1, 0), (3, 0, 5, 1, 4, 2)):
            prompt = SEPARATOR.join([OPENING, *(documents[each] for each in order), QUESTION])
            started = time.monotonic()
            sampling = SamplingParams(max_tokens=8, temperature=0)
            (output,) = llm.generate(prompt, sampling, use_tqdm=False)
            print(
                f"{order}: {time.monotonic() - started:.2f} s, {output.num_cached_tokens} of "
                f"{len(output.prompt_token_ids)} tokens cached: {output.outputs[0].text!r}"
            )
        llm.llm_engine.engine_core.shutdown()


if __name__ == "__main__":
    main()
