import pytest

from harness.backends.flat import Flat, build_tier
from tests.backends import conformance
from tests.backends.support import Prompt
from ucm._errors import StoreError

BACKEND = Flat

HOLLOW = """
#include <ucm/tier.h>
int ucm_tier_open(const struct ucm_tier_setup *setup, struct ucm_tier **out)
{
    static const struct ucm_tier_ops ops = {.size = sizeof ops};
    static struct ucm_tier tier = {.ops = &ops};
    *out = &tier;
    return 0;
}
"""


class TestConformance(conformance.AnyTier, conformance.UnderADisk):
    pass


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"store_pipeline": "Flat|Tape"}, r"Tape, which is none of Cache, .*libucm_tier_tape\.so"),
        ({"flat_colour": "red"}, "Flat takes one setting"),
        ({"flat_path": "/no/such/place"}, "cannot write to flat_path /no/such/place"),
        ({"flot_path": "/mnt"}, "unknown key 'flot_path'"),
    ],
)
def test_a_mistake_stops_start_up_in_the_tiers_own_words(fleet, change, message):
    with pytest.raises(StoreError, match=message):
        fleet.open(**change)


def test_a_tier_without_its_calls_is_refused(fleet, backend, tmp_path):
    (tmp_path / "hollow.c").write_text(HOLLOW)
    build_tier(tmp_path / "hollow.c", backend.root / "libucm_tier_hollow.so")
    with pytest.raises(StoreError, match="the ops of Hollow lack"):
        fleet.open(store_pipeline="Flat|Hollow")


def test_stores_share_cache_only_if_the_tier_has_the_same_settings(fleet, tmp_path):
    prompt = Prompt(4)
    prompt.save(fleet.open("Cache|", unique_id="one"))
    assert prompt.served_by(fleet.open("Cache|", unique_id="one")) == {"Cache"}
    assert prompt.hits(fleet.open("Cache|", unique_id="one", flat_path=str(tmp_path))) == 0
