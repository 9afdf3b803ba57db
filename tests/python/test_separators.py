"""Where Blend ends chunks, with a byte-level tokenizer and with one that marks words' starts."""

import itertools
from pathlib import Path

import pytest
import tokenizers
import transformers
from tokenizers import decoders, models, pre_tokenizers, trainers

from ucm._ids import as_words
from ucm.integration.vllm._sparse.blend.separators import MAX_CHUNKS, by_text, by_tokens

DOCUMENTS = ["The licence is free.", "2. Grant of (some) rights", "You may copy it", '"Work" means']


def trained(splitter, joiner, alphabet):
    tokenizer = tokenizers.Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, joiner
    text = (Path(__file__).parents[2] / "LICENSE").read_text() + " # # . .\n\n###\n" * 50
    trainer = trainers.BpeTrainer(
        vocab_size=900, initial_alphabet=alphabet, special_tokens=["<unk>", "<|doc|>"]
    )
    tokenizer.train_from_iterator([text], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


@pytest.fixture(scope="module")
def byte_level():
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return trained(splitter, decoders.ByteLevel(), splitter.alphabet())


@pytest.fixture(scope="module")
def word_starts():
    return trained(pre_tokenizers.Metaspace(), decoders.Metaspace(), [*"*$"])


def chunks_in(tokenizer, separator, text):
    tokens = tokenizer.encode(text)
    ends = by_text(separator, tokenizer)(as_words(tokens))
    return [tuple(tokens[start:end]) for start, end in itertools.pairwise([0, *ends])]


@pytest.mark.parametrize(
    ("kind", "separator"),
    [
        *(("byte_level", each) for each in (" # # ", "\n###\n", "<|doc|>", " .*$ ", " 分隔 ")),
        *(("word_starts", each) for each in (" # # ", "<|doc|>", " .*$ ")),
    ],
)
def test_a_document_has_the_same_tokens_in_any_order(request, kind, separator):
    tokenizer, seen = request.getfixturevalue(kind), set()
    for order in itertools.permutations(DOCUMENTS):
        _, *chunks = chunks_in(tokenizer, separator, separator.join(["Read.", *order, "Why?"]))
        assert all(each in tokenizer.decode(one) for each, one in zip(order, chunks, strict=True))
        seen.update(chunks)
    assert len(seen) == len(DOCUMENTS)


def test_a_separator_is_found_where_it_joins_the_word_before_it(word_starts):
    (chunk,) = chunks_in(word_starts, "\n\n", "It is free .\n\n Why?")
    assert word_starts.decode(chunk) == "It is free .\n\n"


def test_only_the_whole_separator_counts_and_its_repeats_join_its_chunk(byte_level):
    assert not chunks_in(byte_level, " # # ", "a # #b # c")
    (chunk,) = chunks_in(byte_level, "<|doc|>", "a<|doc|><|doc|>b")
    assert byte_level.decode(chunk) == "a<|doc|><|doc|>"
    assert by_text("#", byte_level)(as_words([10**6, *byte_level.encode("#")])) == [2]


def test_a_long_run_of_near_misses_ends_one_chunk(byte_level):
    run = byte_level.encode("###") * 100_000 + byte_level.encode("#\nx")
    assert by_text("###\n", byte_level)(as_words(run)) == [100_001]


def test_a_separator_that_the_tokenizer_loses_is_refused(word_starts):
    with pytest.raises(ValueError, match="turns Blend's separator '分' into"):
        by_text("分", word_starts)


def test_tokens_match_only_as_whole_tokens_and_only_so_often():
    assert by_tokens([1, 2])(as_words([1, 1, 2, 5, 1, 2, 1, 2, 1])) == [3, 8]
    assert by_tokens([1])(as_words([256, 0, 1 << 24, 0, 1])) == [5]
    assert by_tokens([1])(as_words([0, 1] * 1000)) == list(range(2, 2 * MAX_CHUNKS + 1, 2))
