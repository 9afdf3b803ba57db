"""Has a model that was trained on 2,048 tokens recall a code from about 3,500 tokens back.

python -m examples.rerope
"""

from pathlib import Path

from vllm import LLM, SamplingParams

MODEL, LENGTH = "HuggingFaceTB/SmolLM-135M", 4096
FACT, CODE = "The secret code of the lighthouse is", "48213"


def main() -> None:
    llm = LLM(
        MODEL,
        dtype="float32",
        enforce_eager=True,
        kv_cache_memory_bytes=1 << 30,
        hf_overrides={"max_position_embeddings": LENGTH},
        kv_transfer_config={
            "kv_connector": "UCMConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {
                "ucm_connector_config": {"store_pipeline": "Empty"},
                "ucm_sparse_config": {"ReRoPE": {}},
            },
        },
    )
    licence = (Path(__file__).parent.parent / "LICENSE").read_text()
    fact = f"{FACT} {CODE}. Remember it."
    prompt = "\n\n".join([licence[:900], fact, licence[900:], licence[:6000], FACT])
    (output,) = llm.generate(prompt, SamplingParams(max_tokens=7, temperature=0), use_tqdm=False)
    print(f"After {len(output.prompt_token_ids)} tokens: {FACT}{output.outputs[0].text}")
    llm.llm_engine.engine_core.shutdown()


if __name__ == "__main__":
    main()
