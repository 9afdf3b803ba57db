"""Labelled pairs of sentences: tab-separated, with PAWS's header."""

import csv
import re
from pathlib import Path
from typing import NamedTuple

EVERYDAY = Path(__file__).with_name("data") / "everyday_pairs.tsv"
FREER = EVERYDAY.with_name("freer_pairs.tsv")
_UNTRANSLATED = "NS"  # PAWS-X's mark


class Pair(NamedTuple):
    stored: str
    asked: str
    is_same: bool

    @property
    def is_chinese(self) -> bool:
        return bool(re.search("[\u4e00-\u9fff]", self.stored + self.asked))


def read_pairs(file: Path) -> list[Pair]:
    with file.open(encoding="utf-8-sig", newline="") as text:
        rows = csv.DictReader(text, delimiter="\t", quoting=csv.QUOTE_NONE, restval="")
        if not {"sentence1", "sentence2", "label"} <= set(rows.fieldnames or ()):
            raise ValueError(
                f"{file} needs the tab-separated columns sentence1, sentence2 and label"
            )
        pairs = [Pair(row["sentence1"], row["sentence2"], int(row["label"]) == 1) for row in rows]
    return [pair for pair in pairs if _UNTRANSLATED not in (pair.stored, pair.asked)]
