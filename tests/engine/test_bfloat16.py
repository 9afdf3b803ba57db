"""The methods that read pages, in the type that models come in. AMX packs it a way of its own."""

from functools import partial

from tests.engine import masked, test_sparse
from tests.engine.offline import running
from tests.engine.rope_reference import Reference, error_of
from tests.engine.support import prompt_of
from tests.engine.test_blend import SEPARATOR, ask, blending, chunks_of, joined, ranges_of

ROUNDING = 0.3  # vLLM's own dense attention is up to 0.12 from the float32 references
PROMPT, TOKENS = prompt_of("bfloat16", 671), 20


def test_a_sketch_with_offload(model, workspace):
    method = {"Sketch": {"min_tokens": 300, "offload": True}}
    with test_sparse.sparse(model, workspace, method, dtype="bfloat16") as engine:
        (result,) = engine.run(test_sparse.generate_together, [PROMPT], TOKENS)
    error = partial(test_sparse.error_of, masked.Reference(model), result)
    assert error(result.sequences) < ROUNDING < error([]) / 2


def test_rerope(model, workspace):
    settings = {"ucm_sparse_config": {"ReRoPE": {"window": 128}}}
    with running(model, workspace, settings=settings, dtype="bfloat16") as engine:
        answer = engine.complete(PROMPT, TOKENS)
    reference = Reference(model)
    error = error_of(lambda tokens: reference.rerope(tokens, 128), PROMPT, answer)
    assert error < ROUNDING < error_of(reference.dense, PROMPT, answer) / 2


def test_blend(model, workspace):
    """At ratio 0, because rounding could change which tokens another ratio picks."""
    chunks, options = chunks_of("a", 150, 170, 133), {"separator": SEPARATOR, "ratio": 0}
    with blending(model, workspace, options, dtype="bfloat16") as engine:
        engine.run(ask, joined(chunks))
        chunks.reverse()
        prompt = joined(chunks)
        answer = engine.run(ask, prompt, TOKENS)
    reference = Reference(model)
    error = error_of(partial(reference.blend, chunks=ranges_of(chunks), ratio=0), prompt, answer)
    assert error < ROUNDING < error_of(reference.dense, prompt, answer) / 2
