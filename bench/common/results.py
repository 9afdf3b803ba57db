"""Each section's figures and raw samples, as JSON."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from bench.common.figures import Figure

ROOT = Path(__file__).resolve().parents[2]
RESULTS = ROOT / "build/bench"


def save(folder: Path, section: str, figures: Sequence[Figure]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{section}.json").write_text(json.dumps(list(map(asdict, figures)), indent=1))


def load(folder: Path) -> dict[str, list[Figure]]:
    return {
        file.stem: [Figure(**fields) for fields in json.loads(file.read_text())]
        for file in sorted(folder.glob("*.json"))
    }
