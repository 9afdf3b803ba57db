"""A run's folder. Its files are only appended to, so a process that dies loses nothing in them."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from bench.common.figures import Figure, markdown_table


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        path.touch()
        self._read = path.stat().st_size

    def add(self, text: str) -> None:
        with self.path.open("a") as file:
            print(text, file=file)

    def news(self) -> str:
        """What any process has added since this object was made, or last asked."""
        with self.path.open("rb") as file:
            file.seek(self._read)
            data = file.read()
        self._read += len(data)
        return data.decode(errors="replace")


class Report:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.results = Journal(folder / "results.md")
        self.log = Journal(folder / "log.txt")
        self._samples = Journal(folder / "samples.jsonl")

    def add_sample(self, series: str, seconds: float) -> None:
        self._samples.add(json.dumps({"series": series, "seconds": seconds}))

    def samples(self) -> dict[str, list[float]]:
        found = defaultdict(list)
        for row in map(json.loads, self._samples.path.read_text().splitlines()):
            if "series" in row:
                found[row["series"]].append(row["seconds"])
        return dict(found)

    def add_figures(self, figures: Sequence[Figure]) -> None:
        for figure in figures:
            self._samples.add(json.dumps(asdict(figure)))
        if figures:
            self.results.add(f"\n{markdown_table(figures)}\n")
