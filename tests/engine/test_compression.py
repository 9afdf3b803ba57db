"""A bf16 model's KV through a compressed directory, with no Cache to serve it raw."""

from tests.engine.offline import generate, running
from tests.engine.support import prompt_of, wait_for_records

PROMPT = prompt_of("compressed", 520)
KV_BYTES = 512 * 4 * 2 * 2 * 64 * 2


def test_lossless_kv_gives_the_same_answer_and_lossy_kv_is_kept_apart(model, workspace):
    answers, sizes = {}, {}
    for codec in ("int8", None):
        earlier = set(workspace.records())
        settings = {"store_pipeline": "Posix", "compression": codec}
        with running(model, workspace, settings=settings, dtype="bfloat16") as engine:
            cold = engine.run(generate, PROMPT)
            own = engine.complete(PROMPT)
            wait_for_records(workspace, len(earlier) + 4)
            answers[codec] = engine.complete(PROMPT)
        assert (cold.cached_tokens, own.cached_tokens, answers[codec].cached_tokens) == (
            0,
            512,
            512,
        )
        sizes[codec] = sum(file.stat().st_size for file in set(workspace.records()) - earlier)
    assert answers[None] == own
    assert 0 < abs(answers["int8"].logprobs[0] - own.logprobs[0]) < 0.1
    assert KV_BYTES / sizes[None] > 1.3
    assert KV_BYTES / sizes["int8"] > 1.7
