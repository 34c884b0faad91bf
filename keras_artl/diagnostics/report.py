"""The outlier report."""

import html
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from keras_artl.arrays import Array
from keras_artl.diagnostics.labels import RowLabels

REASONS = ("", "high", "low", "stuck", "out of bounds")
_PRINTED, _TABULATED, _SMALLEST_PILE = 5, 15, 4


@dataclass(frozen=True, eq=False, repr=False)
class OutlierReport:
    """Which rows are wrong, and by how much. Print it for a summary.

    Attributes:
        observed: The targets, shaped (rows, outputs), in the user's units.
        expected: What the model expects there.
        deviations: How far each target lies above the centre of the noise, in local noise sd; NaN
            where a target counts nowhere.
        probabilities: That each target is wrong.
        codes: Each target's place in `REASONS`.
        lower: The value below which each target would be flagged.
        upper: The value above which it would be.
        unfamiliar: For each row, whether its features lie beyond the training rows, or hold a
            category that under two of them did, or a gap where they had none.
        output_names: The outputs.
        out_of_sample: Whether `expected` comes from networks that did not see the row.
        labels: The user's index, if the data had one.
    """

    observed: Array
    expected: Array
    deviations: Array
    probabilities: Array
    codes: Array
    lower: Array
    upper: Array
    unfamiliar: Array
    output_names: list[str]
    out_of_sample: bool
    labels: RowLabels | None

    @classmethod
    def joined(cls, parts: list[OutlierReport]) -> OutlierReport:
        """Returns one report of all the parts' rows. Only a single part may have labels."""
        if len(parts) == 1:
            return parts[0]
        tables = {k: v for k, v in vars(parts[0]).items() if isinstance(v, np.ndarray)}
        whole: dict[str, Any] = {k: np.concatenate([vars(p)[k] for p in parts]) for k in tables}
        return replace(parts[0], **whole)

    @property
    def scores(self) -> Array:
        """The sizes of the `deviations`."""
        return np.asarray(np.abs(self.deviations))

    @property
    def flags(self) -> Array:
        """Which targets are outliers."""
        return np.asarray(self.codes > 0)

    @property
    def clean(self) -> Array:
        """Which targets count and are not outliers."""
        return np.asarray(~self.flags & ~np.isnan(self.deviations))

    @property
    def probability(self) -> Array:
        """For each row, the probability that a target is wrong: the highest of its outputs'."""
        return np.asarray(np.fmax.reduce(self.probabilities, axis=1))

    @property
    def reason(self) -> Array:
        """For each row, why its worst target is flagged, or ""."""
        worst = np.where(self.flags, self.scores, -1).argmax(axis=1)
        return np.array(REASONS, object)[self.codes[np.arange(len(worst)), worst]]

    @property
    def mask(self) -> Array:
        """For each row, whether any of its targets is an outlier."""
        return np.asarray(self.flags.any(axis=1))

    @property
    def score(self) -> Array:
        """For each row, its highest score."""
        return np.asarray(np.fmax.reduce(self.scores, axis=1))

    @property
    def missing(self) -> int:
        """How many targets were NaN."""
        return int(np.isnan(self.observed).sum())

    def to_frame(self) -> Any:
        """Returns a pandas DataFrame with the user's index.

        Its columns are `observed`, `expected`, `score`, `outlier`, `probability`, `reason`,
        `lower`, `upper` and `unfamiliar`. With several outputs each has its own of the first eight,
        as in `score_y0`, and the middle four also cover the row.
        """
        import pandas as pd

        parts = {"observed": self.observed, "expected": self.expected, "score": self.scores}
        parts |= {"outlier": self.flags, "probability": self.probabilities}
        parts |= {"reason": np.array(REASONS, object)[self.codes]}
        parts |= {"lower": self.lower, "upper": self.upper}
        several = len(self.output_names) > 1
        table = {
            f"{kind}_{name}" if several else kind: values[:, output]
            for output, name in enumerate(self.output_names)
            for kind, values in parts.items()
        }
        table |= {"score": self.score, "outlier": self.mask}
        table |= {"probability": self.probability, "reason": self.reason}
        table |= {"unfamiliar": self.unfamiliar}
        return pd.DataFrame(table, index=self.labels and self.labels.to_index())

    def __repr__(self) -> str:
        worst = (
            f"  row {label}: {name} is {observed}, expected {expected} ({score} sd, {reason})"
            for label, name, observed, expected, score, reason in self._worst(_PRINTED)
        )
        return "\n".join([*self._summary(), *worst])

    def _repr_html_(self) -> str:
        def tagged(tag: str, texts: Iterable[str]) -> str:
            return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

        head = tagged("th", ("row", "output", "observed", "expected", "score", "reason"))
        body = "".join(f"<tr>{tagged('td', cells)}</tr>" for cells in self._worst(_TABULATED))
        table = f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
        # The classes keep a notebook from typesetting what lies between two dollar signs.
        classes = "tex2jax_ignore mathjax_ignore"
        return f'<div class="{classes}">{tagged("p", self._summary())}{table}</div>'

    def _summary(self) -> list[str]:
        mask, source = self.mask, "out-of-sample" if self.out_of_sample else "in-sample"
        lines = [
            f"{mask.sum():,} of {len(mask):,} rows flagged ({mask.mean():.1%}), "
            f"from {source} residuals."
        ]
        if self.missing:
            lines.append(f"{self.missing:,} target(s) were missing, and counted nowhere.")
        if self.unfamiliar.any():
            lines.append(f"{self.unfamiliar.sum():,} row(s) are unfamiliar, and judged leniently.")
        if len(self.output_names) > 1:
            counts = zip(self.output_names, self.flags.sum(axis=0), strict=True)
            lines.append("By output: " + ", ".join(f"{name} {count:,}" for name, count in counts))
        for name, y, flags in zip(self.output_names, self.observed.T, self.flags.T, strict=True):
            values, repeats = np.unique(y[flags], return_counts=True)
            if repeats.max(initial=0) >= max(_SMALLEST_PILE, flags.sum() / 5):
                lines.append(
                    f"{repeats.max():,} flagged rows hold exactly {name} = "
                    f"{values[repeats.argmax()]:.6g}, which was taken for a dropout or a code."
                )
        return lines

    def _worst(self, count: int) -> Iterator[tuple[str, ...]]:
        """Describes the worst target of each of the worst flagged rows."""
        rows, scores = np.flatnonzero(self.mask), np.where(self.flags, self.scores, -1)
        for row in rows[np.argsort(-scores[rows].max(axis=1))[:count]]:
            at = row, scores[row].argmax()
            label = ", ".join(str(v[row]) for v in self.labels.levels) if self.labels else str(row)
            numbers = f"{self.observed[at]:.6g}", f"{self.expected[at]:.6g}", f"{scores[at]:.3g}"
            yield label, self.output_names[at[1]], *numbers, REASONS[self.codes[at]]
