import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_each_test_that_the_guarantees_name_exists():
    sources = [*ROOT.glob("tests/*/*.py"), *ROOT.glob("tests/c/test_*.c")]
    code = "".join(source.read_text() for source in sources)
    tests = set(re.findall(r"(?:def test_|static void )(\w+)\(", code))
    page = (ROOT / "docs/internals/testing.md").read_text().partition("## The tests behind")[2]
    named = set(re.findall(r"`([a-z]+(?:_[a-z]+){2,})`", page))
    assert len(named) > 50
    assert named - tests == set()
