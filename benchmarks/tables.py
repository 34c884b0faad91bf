"""Prints results as Markdown."""

import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any


def show(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Prints a table, with numbers to three digits."""
    lines = [header, ["---"] * len(header)]
    lines += [[f"{v:.3g}" if isinstance(v, float) else str(v) for v in row] for row in rows]
    print("\n".join("| " + " | ".join(line) + " |" for line in lines), end="\n\n", flush=True)


def cached(measure: Callable[..., dict[str, float]], *arguments: Any) -> dict[str, float]:
    """Keeps each result under `output/`, so a run can resume. Delete them when the code changes."""
    name = "-".join([measure.__name__, *(Path(str(argument)).name for argument in arguments)])
    file = Path("output", "figures", f"{name}.json")
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(measure(*arguments), default=float))
    return json.loads(file.read_text())
