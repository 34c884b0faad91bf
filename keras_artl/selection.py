"""What a fit used, and the evidence for it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from keras_artl.settings import Settings

WIDTH = 32


@dataclass(frozen=True)
class Candidate:
    """A setting that was cross-validated.

    Attributes:
        family: "table", "smooth", "steps" or "waves" if it is built in; else "network".
        order: k.
        power: q.
        strength: λ.
        decay: The built-in network's weight decay.
        error: Out-of-fold squared error on unflagged rows, in standardised units, with the largest
            errors counted linearly.
        share: Its share of the final model's members.
        refined: Whether it belongs to the last round, which trains longer on a finer ladder.
    """

    family: str
    order: int
    power: float
    strength: float
    decay: float
    error: float
    share: float
    refined: bool


@dataclass(frozen=True)
class Block:
    """The members of one family in the final model, with λ for each."""

    family: str
    order: int
    power: float
    strengths: list[float]
    width: int = WIDTH


@dataclass(frozen=True, repr=False)
class Selection:
    """The settings of a fitted model. Print it for the reasons.

    `strength`, `order`, `power` and `family` describe the family with the most members.

    Attributes:
        blocks: The members, by family.
        keeps: h/n for each output.
        candidates: Everything that was cross-validated; empty if nothing was searched.
        rows: How many rows the search used, or were held out to choose during training.
        folds: Into how many folds it split them.
        targets: Each output's step, bounds, noise and scale, in words.
    """

    blocks: list[Block]
    keeps: list[float]
    candidates: list[Candidate] = field(default_factory=list)
    rows: int = 0
    folds: int = 0
    targets: list[str] = field(default_factory=list, compare=False)

    @property
    def family(self) -> str:
        """The leading family."""
        return self.blocks[0].family

    @property
    def order(self) -> int:
        """k."""
        return self.blocks[0].order

    @property
    def power(self) -> float:
        """q."""
        return self.blocks[0].power

    @property
    def strength(self) -> float:
        """λ: the median over the leading family's members."""
        return float(np.quantile(self.blocks[0].strengths, 0.5, method="lower"))

    @property
    def keep(self) -> float:
        """h/n: the smallest over the outputs."""
        return min(self.keeps)

    @property
    def members(self) -> int:
        """How many networks the model averages."""
        return sum(len(block.strengths) for block in self.blocks)

    def honours(self, settings: Settings) -> bool:
        """Says whether it uses every number that `settings` fixes, and obeys `max_keep`."""
        used: dict[str, Sequence[float]] = {
            "strength": [strength for block in self.blocks for strength in block.strengths],
            "keep": self.keeps,
            "order": [block.order for block in self.blocks],
            "power": [block.power for block in self.blocks],
        }
        fixed = all(getattr(settings, name) in (None, v) for name in used for v in used[name])
        return fixed and max(self.keeps) <= settings.max_keep

    def __repr__(self) -> str:
        head = (
            f"strength={self.strength:.3g}, keep={self.keep:.3f}, order={self.order}, "
            f"power={self.power:g} ({self.family})"
        )
        if not self.candidates:
            watched = f"chosen during training, on {self.rows:,} held-out rows"
            how = watched if self.rows else "as given, without a search"
            return "\n".join([f"{head}: {how}.", *self.targets])
        lines = [
            head,
            *self.targets,
            f"{len(self.candidates)} candidates were compared over {self.folds} folds of "
            f"{self.rows:,} rows. Their mix of least error gives {self.members} member(s):",
            "  family   order  power  strength  out-of-fold error  share",
        ]
        best = {}
        for c in sorted(self.candidates, key=lambda c: -c.error):
            best[c.family, c.order, c.power] = c
        chosen = {(c.family, c.order, c.power) for c in self.candidates if c.share}
        shown = [c for c in self.candidates if c.share]
        shown += [c for kind, c in best.items() if kind not in chosen]
        lines += [
            f"  {c.family:<8} {c.order:>5} {c.power:>6g} {c.strength:>9.2g} {c.error:>18.4g} "
            f"{c.share:>6.0%}"
            for c in sorted(shown, key=lambda c: (-c.share, c.error))
        ]
        return "\n".join(lines)
