"""Media count by their contents, whatever vLLM calls them. Each image starts at token 20."""

import pytest

from tests.scheduler import extras
from tests.scheduler.script import prompt_of

PROMPT = prompt_of("media", 75)
BEFORE_IMAGE, WHOLE = 20, 72
RED, BLUE = 1, 2


def ask(engine, colour, name):
    return engine.run(PROMPT, extras=extras.image(colour, BEFORE_IMAGE, 8, name))


@pytest.mark.parametrize("name", ["photo", "ab" * 32, "content:" + "ab" * 32])
def test_another_image_under_one_name_misses_after_a_restart(start, name):
    ask(start(), RED, name)
    assert ask(start(), BLUE, name) == 16
    assert ask(start(), RED, name) == WHOLE


def test_a_name_that_has_stood_for_two_images_stores_no_more(start, ucm_log):
    """vLLM's own caches may then give a request the other image's KV."""
    engine = start()
    ask(engine, RED, "photo")
    assert [ask(engine, colour, "photo") for colour in (BLUE, BLUE, RED)] == [16, 20, 20]
    assert "one UUID" in ucm_log.text
    assert ask(start(), BLUE, "photo") == BEFORE_IMAGE


@pytest.mark.parametrize(("is_trusted", "hit"), [(False, BEFORE_IMAGE), (True, WHOLE)])
def test_media_whose_contents_the_scheduler_lacks_hit_only_on_trust(start, is_trusted, hit):
    engine = start(settings={"trust_media_uuids": is_trusted})
    for expected in (0, hit):
        image = extras.image(RED, BEFORE_IMAGE, 8)
        image.arguments["mm_features"][0].data = None
        assert engine.run(PROMPT, extras=image) == expected


def test_an_image_counts_for_its_name_though_its_request_is_not_cached(start):
    engine = start()
    opting_out = {"ucm_load": False, "ucm_save": False}
    engine.run(PROMPT, extras=extras.image(RED, BEFORE_IMAGE, 8, "photo"), extra_args=opting_out)
    assert [ask(engine, BLUE, "photo") for _ in "12"] == [0, BEFORE_IMAGE]
