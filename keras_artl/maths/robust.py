"""Centres, scales and fences that wrong values cannot move."""

import numpy as np

from keras_artl.arrays import Array

MAD_TO_SD = 1.482602218505602
_MANY_VALUES = 20
_SKEWED = 1.4


def centre_and_scale(values: Array) -> tuple[float, float]:
    """Returns the median, and the median absolute deviation as a normal standard deviation.

    Where a third or more of the values equal the median, the scale is that of the others.
    """
    centre = float(np.quantile(values, 0.5, method="lower"))
    deviations = np.abs(values - centre)
    moved = deviations[deviations > 0]
    if len(moved) == 0:
        return centre, abs(centre) or 1.0
    if len(moved) > len(values) * 2 / 3:
        return centre, MAD_TO_SD * float(np.quantile(deviations, 0.5, method="lower"))
    # The lower quartile, because wrong values may be most of the few that are left.
    return centre, 2 * MAD_TO_SD * float(np.quantile(moved, 0.25, method="lower"))


def middle_and_scale(values: Array) -> tuple[float, float]:
    """As `centre_and_scale`, but averages around the median, which is itself one of the values."""
    median, scale = centre_and_scale(values)
    near = (values[np.abs(values - median) < scale] - median) / scale
    return median + scale * float(np.average(near, weights=1 - near**2)), scale


def rounded_out(value: float, spread: float, up: bool) -> float:
    """Rounds to about a thousandth of `spread`, so that a saved bound is no row's own value."""
    unit = 10.0 ** np.floor(np.log10(spread / 1000))
    return float((np.ceil if up else np.floor)(value / unit) * unit)


def feature_centre_and_scale(ordered: Array) -> tuple[float, float]:
    """Returns the median and spread of a sorted feature, with its outer 1% pulled in.

    The spread is at least a tenth of the range, so a rare flag does not become a huge input.
    """
    sample = ordered[:: 1 + len(ordered) // 100_000]
    edge = len(sample) // 100
    centre = float(sample[len(sample) // 2])
    spread = float(np.std(np.clip(sample, sample[edge], sample[-1 - edge]) - centre))
    return centre, max(spread, float(ordered[-1] - ordered[0]) / 10) or 1.0


def straightening_log(ordered: Array) -> tuple[float, float, float, float]:
    """Returns the origin, knee, mean and sd of the log(1 + (x − origin)/knee) that is least skewed.

    All four are zero where the sorted values have no long upper tail.
    """
    if _skewness(ordered) < _SKEWED:
        return 0.0, 0.0, 0.0, 0.0
    above = ordered - ordered[0]
    nearest = above[above > 0][0]
    knees = np.geomspace(max(nearest, 1e-9), max(nearest, 1), 19)
    logs = np.log1p(above / knees[:, None])
    best = np.argmin(np.abs(_skewness(logs)))
    return float(ordered[0]), float(knees[best]), float(logs[best].mean()), float(logs[best].std())


def _skewness(values: Array) -> Array:
    centred = values - values.mean(-1, keepdims=True)
    return np.asarray(np.mean(centred * centred * centred, -1) / centred.std(-1) ** 3)


def main_values(values: Array) -> Array:
    """Returns the values within their `fences`, sorted."""
    ordered = np.sort(values)
    floor, ceiling = fences(ordered)
    return np.asarray(ordered[(ordered >= floor) & (ordered <= ceiling)])


def fences(ordered: Array) -> tuple[float, float]:
    """Returns bounds that shut out the sentinels and typing errors among sorted values.

    A value is shut out when a wide gap parts it from the rest. Gaps are measured between distinct
    values, so a sentinel counts once however many rows hold it, and a long tail has no gap.
    """
    distinct = np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])
    if len(distinct) < 3:
        return -np.inf, np.inf
    usual = len(ordered) / len(distinct)
    first = np.searchsorted(ordered, ordered[0], "right")
    last = len(ordered) - np.searchsorted(ordered, ordered[-1])
    common = max(3, 3 * usual)
    return -_upper_fence(-distinct[::-1], first >= common), _upper_fence(distinct, last >= common)


def _upper_fence(distinct: Array, last_is_common: object) -> float:
    many = len(distinct) >= _MANY_VALUES
    # Among few levels only the last may go: missingness then still tells it from the others.
    spare = len(distinct) // 10 if many else 1
    inner = distinct[-spare - 1 : -1]
    base = distinct[spare if len(distinct) > 3 else 0]
    spans, gaps = inner - base, distinct[-spare:] - inner
    wide = gaps > (4 if many else 30) * spans
    if many and last_is_common:
        wide[-1] |= gaps[-1] > spans[-1]
    if not wide.any():
        return np.inf
    first = np.argmax(wide)
    return float(inner[first] + min(gaps[first] / 2, 10 * spans[first]))
