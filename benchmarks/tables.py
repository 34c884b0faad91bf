"""Prints results as Markdown."""

from collections.abc import Iterable, Sequence
from typing import Any


def show(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Prints a table, with numbers to three digits."""
    lines = [header, ["---"] * len(header)]
    lines += [[f"{v:.3g}" if isinstance(v, float) else str(v) for v in row] for row in rows]
    print("\n".join("| " + " | ".join(line) + " |" for line in lines), end="\n\n", flush=True)
