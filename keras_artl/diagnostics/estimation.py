"""Fits a `Judge` by maximum likelihood, with expectation maximisation from several starts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from keras_artl.arrays import Array
from keras_artl.data.support import Support
from keras_artl.diagnostics.judge import NARROW, Cells, Judge, Readings
from keras_artl.diagnostics.noise import FEATURES, LEVEL, WEIGHT, Noise, ramps
from keras_artl.maths import robust
from keras_artl.maths.mixture import FARTHEST, TAILS, Mixture
from keras_artl.maths.warp import LOGARITHM, Warp

# In units of the spread of the expected values. Below the first, a residual is rounding; below the
# second, it may be the optimizer's error and not the data's.
_RESOLUTION, LEAST_MISTAKE = 1e-4, 0.02
ROWS, _ROUNDS, _SETTLED = 3000, 24, 2e-4
_MOST_SKEW, _MOST_SWAPS, _ROOT_TAU = 1.2, 0.48, np.sqrt(2 * np.pi)
# How many times its middle 80% the noise may span. The heaviest tail on a plain scale spans 14.
_WILDEST = 40
# No group of rows is taken to be more than this many times noisier than the rest.
_NOISIEST = 300
# Lumps start from the rows beyond this score.
_FAR = 3.5
# In sd. Nearer than this, a flag would too often be on a right target.
_AMONG_NOISE = 3.0
# A code is held by this many rows, this many times the bulk of the values away.
_CODE_ROWS, _CODE_SPANS = 3, 4
_KNOTS = (0.0, 0.2, 0.5, 0.8, 0.95, 1.0)
# A weight acts by a power law, so one slope on each side of the median is enough.
_WEIGHT_KNOTS = (0.0, 0.5, 0.5, 1.0, 1.0, 1.0)
# A tail costs this over its degrees of freedom. Among few rows, far ones are more likely mistakes.
_TAIL_PRIOR = 9.0
_SCREENED, _MOST_COVARIATES = 30, 5
# Precisions of normal priors: on a rise of log σ, on a shift in units of σ, and on the skew.
_SLOPE_PRIOR, _SHIFT_PRIOR, _SKEW_PRIOR = 1.0, 4.0, 30.0


def judge_of(
    rows: Readings, bounds: tuple[float, float] | None, least: float = LEAST_MISTAKE
) -> Judge:
    """Returns the likeliest judge of rows that may be dirty, best with unseen rows' predictions."""
    rough = Support.find(rows.y, bounds, clean=False)
    judge = estimate(rows, rough, scales(rows.y, rough), least)[0]
    support = support_of(rows.y, judge.verdict(rows).probability > 0.5, bounds)
    warps = [judge.warp] if support.floor == rough.floor else scales(rows.y, support)
    return judge if support == rough else estimate(rows, support, warps, least)[0]


def swapped_share(rows: Readings) -> float:
    """Returns the share of targets that are likelier any value in their range than normal noise.

    A flexible network's own training rows show this best, since it fits the right ones closely.
    """
    sizes = np.abs(rows.y - rows.expected) / _span(rows.y)
    share, sd = _MOST_SWAPS / 2, robust.MAD_TO_SD * np.median(sizes) + _RESOLUTION
    for _ in range(_ROUNDS):
        noise = (1 - share) * np.exp(-np.square(np.minimum(sizes / sd, 30)) / 2) / (sd * _ROOT_TAU)
        clean = noise / (noise + share + 1e-300)
        share = min(1 - clean.mean(), _MOST_SWAPS)
        sd = np.sqrt(np.average(np.minimum(sizes, 1) ** 2, weights=clean)) + _RESOLUTION
    return float(share)


def lenient(judge: Judge, rows: Readings) -> Judge:
    """Returns a judge that flags no row among the noise, however many swaps may land there."""
    sd = np.median(judge.sd(rows) * judge.warp.slope(rows.expected))
    return replace(
        judge, least=max(judge.least, float(_AMONG_NOISE * sd * bool(judge.mixture.swaps)))
    )


def _span(values: Array) -> float:
    """Returns the range of the values but for sentinels."""
    return float(np.ptp(robust.main_values(values))) or 1.0


def support_of(y: Array, flagged: Array, bounds: tuple[float, float] | None) -> Support:
    """Measures the unflagged targets."""
    return Support.find(y if flagged.all() else y[~flagged], bounds)


def scales(y: Array, support: Support, roots: bool = True) -> list[Warp]:
    """Returns the warps worth comparing. The first is plain.

    A root is steep at its origin, so a network that learns on it heeds little but the lowest rows.
    Without `roots`, a logarithm that bends late takes their place.
    """
    plain = Warp(*robust.middle_and_scale(y))
    origin = support.floor if np.isfinite(support.floor) else 0.0
    sizes = np.abs(y[(y != origin) & ~support.beyond(y)] - origin)
    if len(sizes) == 0:
        return [plain]
    low, middle, high = np.quantile(sizes, [0.05, 0.3, 0.8], method="lower")
    mild = [(0.5, low), (0.25, low / 50)] if roots else [(LOGARITHM, high)]
    knees = (*mild, (LOGARITHM, middle), (LOGARITHM, low / 5))
    # Two digits, so that a saved knee is no row's own value.
    curved = [(float(f"{max(knee, support.step / 2):.2g}"), power) for power, knee in knees]
    return [plain, *(Warp(origin, knee, power, support.floor) for knee, power in curved)]


def estimate(
    rows: Readings,
    support: Support,
    warps: Sequence[Warp],
    least: float = LEAST_MISTAKE,
    even: bool = False,
    quick: bool = False,
    trusted: Array | None = None,
    loyal: bool = False,
    swaps: float = 0.0,
) -> tuple[Judge, float]:
    """Returns the likeliest judge on some scales, and its penalised log-likelihood.

    Args:
        rows: Those that have a target.
        support: Their step and bounds.
        warps: The scales to compare. Any but the first must pay for being chosen.
        least: The smallest mistake, as a share of the spread of the expected values.
        even: Whether σ must be the same at every level, so that only the warp can even it out.
        quick: Whether to leave out the start that looks for mistakes on one side.
        trusted: The rows that an earlier judge found clean, which give a further start.
        loyal: Whether that start wins a near tie. A rough fit blurs the good rows of a group, and
            its mistakes may then just pass for noise, from which no later fit would recover.
        swaps: The share that `swapped_share` found in other rows, which gives a further start.
    """
    some = np.linspace(0, len(rows.y) - 1, min(len(rows.y), ROWS)).astype(int)
    rows, trusted = rows.take(some), None if trusted is None else trusted[some]
    fits = [_Fit(rows, support, warp, least, even) for warp in warps]
    # A logarithm pays more: its long upper tail hides mistakes, and draws them together.
    tolls = np.log(len(rows.y)) * np.array(
        [0, *(1 + 2 * (w.power == LOGARITHM) for w in warps[1:])]
    )
    states = []
    for fit in fits:
        start = fit.start()
        states.append(_likeliest(fit.climb(start), *map(fit.climb, fit.with_lumps(start))))
    # Many mistakes on one side pass for skew at first, so the plain scale gets this start too.
    best = int(np.argmax(np.array([state.likelihood for state in states]) - tolls))
    for n in {0, best} if not quick else ():
        fit = fits[n]
        states[n] = _likeliest(states[n], *map(fit.climb, fit.with_lumps(fit.core())))
        if trusted is not None and not trusted.all():
            start = fit.start(trusted)
            own = fit.climb(*fit.with_lumps(start) or [start])
            bonus = loyal * 2 * fit.toll
            states[n] = _likeliest(states[n], own._replace(likelihood=own.likelihood + bonus))
    if swaps:
        states[0] = _likeliest(states[0], fits[0].climb(fits[0].swapped(swaps)))
    best = int(np.argmax(np.array([state.likelihood for state in states]) - tolls))
    return fits[best].result(states[best]), states[best].likelihood


def _likeliest(*states: _State) -> _State:
    return max(states, key=lambda state: state.likelihood)


class _State(NamedTuple):
    """The parameters as they climb. `gamma` is log σ's level, then the `chosen` ramps' slopes."""

    mixture: Mixture
    chosen: list[int]
    gamma: Array
    shifts: Array
    anchor: float
    likelihood: float = -np.inf


class _Fit:
    """The rows on one scale, with the covariates of σ that are worth testing."""

    def __init__(
        self, rows: Readings, support: Support, warp: Warp, least: float, even: bool
    ) -> None:
        self.rows, self.support, self.warp, self.even = rows, support, warp, even
        self.level, self.cells = warp(rows.expected), Cells.of(rows.y, support, warp)
        *_, self.z, self.low, self.high = self.cells
        self.residuals, self.doubt = self.z - self.level, rows.doubt * warp.slope(rows.expected)
        # Where the start measures the noise: an exact zero in a pile says nothing about it.
        inside = np.isfinite(self.high - self.low)
        self.wrong = support.beyond(rows.y, stated=True) | (_codes(rows) & inside)
        self.free = inside if inside.sum() >= 5 else np.ones(len(inside), bool)
        rough = robust.MAD_TO_SD * np.median(np.abs(self.residuals[self.free]))
        edges = np.quantile(self.level, [0.01, 0.99])
        middle, scale = robust.centre_and_scale(rows.y)
        spread = max(np.std(np.clip(self.level, *edges)), 1e-2 * scale * warp.slope(middle))
        self.resolution, self.least = float(_RESOLUTION * spread), float(least * spread)
        self.cell = float(np.median((self.high - self.low)[inside])) if inside.any() else 0.0
        rough = max(rough, self.resolution, self.cell / 3)
        table = np.column_stack(
            [self.level, 0 * self.level if rows.weight is None else rows.weight, rows.x]
        )
        # A month with many faults must not pass for a noisy month.
        table[:, FEATURES + np.array(rows.trends, int)] = 0
        sizes = np.log(np.clip(np.abs(self.residuals), rough / 5, 1e3 * rough))
        centred = table - table.mean(0)
        related = np.abs((sizes - sizes.mean()) @ centred) / (centred.std(0) + 1e-300)
        related[LEVEL] = np.inf
        self.columns = np.sort(np.argsort(-related)[:_SCREENED])
        self.knots = np.quantile(table[:, self.columns], _KNOTS, axis=0).T
        self.knots[self.columns == WEIGHT] = np.quantile(table[:, WEIGHT], _WEIGHT_KNOTS)
        self.ramps = ramps(table[:, self.columns], self.knots)
        self.toll, self.redundancy = 7.5 + np.log(table.shape[1]), rows.redundancy

    def core(self) -> _State:
        """Takes the densest half of the residuals for the noise."""
        return self._even(*_densest_half(self.residuals[self.free]), tail=15.0)

    def swapped(self, share: float) -> _State:
        """Takes a share of the targets for replaced, and the rest's middle for the noise."""
        size = np.quantile(np.abs(self.residuals), (1 - share) / 2)
        state = self._even(0.0, robust.MAD_TO_SD * size, tail=15.0)
        mixture = replace(state.mixture, strays=1e-3, swaps=share, span=_span(self.z))
        return state._replace(mixture=mixture)

    def start(self, trusted: Array | None = None) -> _State:
        """Takes the `trusted` residuals for the noise, or else nearly all of them."""
        rows = self.free if trusted is None or not trusted[self.free].any() else self.free & trusted
        middle = float(np.median(self.residuals[rows]))
        sd = robust.MAD_TO_SD * np.median(np.abs(self.residuals[rows] - middle))
        state = self._even(middle, sd, tail=4.0)
        for _ in range(5):
            # A group of noisy rows must get the chance to be noise before it is given up.
            scores, posteriors = self._expect(state, [4.0])[1:]
            clean = np.maximum(1 - posteriors.sum(axis=0), 0.5 * (np.abs(scores) < _NOISIEST))
            clean = clean if trusted is None else 1.0 * trusted
            state = self._maximise(state, clean * ~self.wrong, grow=True)
        return state

    def _even(self, shift: float, sd: float, tail: float) -> _State:
        sd = max(sd, self.resolution, self.cell / 3)
        mixture = Mixture(tail, 0.0, 0.02, np.array([[0.0, 2.0, 1.0]] * 2), sd)
        return _State(mixture, [], np.log([sd]), np.r_[shift, np.zeros(len(_KNOTS))], shift)

    def with_lumps(self, state: _State) -> list[_State]:
        """Returns the state with lumps where the far rows lie, if there are enough of those."""
        scores, sd = self._expect(state, [state.mixture.tail])[1], self._noise(state)[1]
        far = np.array([0 * scores, scores < -_FAR, scores > _FAR]) * ~self.wrong
        mixture = replace(state.mixture.refitted(scores, sd, far), strays=0.02)
        return [state._replace(mixture=mixture)] if mixture.lumps[:, 0].any() else []

    def climb(self, state: _State) -> _State:
        """Improves the parameters until the likelihood settles."""
        for number in range(_ROUNDS + 1):
            # Every third round reconsiders the tail and the covariates, which is slower.
            before, review = state.likelihood, number % 3 == 0 and number > 0
            state, scores, posteriors = self._expect(
                state, self._tails(state) if review else [state.mixture.tail]
            )
            settled = review and number > 3 and state.likelihood - before < _SETTLED * len(scores)
            if settled or number == _ROUNDS:
                break
            state = state._replace(
                mixture=state.mixture.refitted(scores, self._noise(state)[1], posteriors)
            )
            state = self._maximise(state, 1 - posteriors.sum(axis=0), grow=review)
        return state

    def result(self, state: _State) -> Judge:
        """Returns the judge that has these parameters."""
        slopes, used = np.zeros(self.ramps.shape[1:]), sorted({LEVEL, *state.chosen})
        slopes[state.chosen] = state.gamma[1:].reshape(-1, len(_KNOTS) - 1)
        parts = (self.columns[used], self.knots[used], slopes[used], float(state.gamma[0]))
        wrong = self._expect(state, [state.mixture.tail])[2].sum(axis=0)
        low, high = (float(np.mean(wrong * np.isinf(end))) for end in (self.low, self.high))
        mixture = replace(state.mixture, dropouts=(low, high))
        return Judge(self.support, self.warp, Noise(*parts, state.shifts), mixture, self.least)

    def _tails(self, state: _State) -> list[float]:
        """Returns the tails under which a clean reading has a usable mean. The lightest always has.

        A heavy tail on a logarithmic scale has none, and would pass a mistake of any size as noise.
        """
        centre, sd = map(np.median, self._noise(state))

        def tame(tail: float) -> bool:
            u = replace(state.mixture, tail=tail).quantile(np.array([1e-4, 0.1, 0.9, 1 - 1e-4]))
            y = self.warp.inverse(centre + sd * u)
            return bool(y[3] - y[0] <= _WILDEST * (y[2] - y[1]))

        return [*filter(tame, TAILS[:-1]), TAILS[-1]]

    def _design(self, chosen: list[int]) -> Array:
        return np.column_stack(
            [np.ones(len(self.z)), self.ramps[:, chosen].reshape(len(self.z), -1)]
        )

    def _noise(self, state: _State) -> tuple[Array, Array]:
        """Returns what the judge will: each row's centre, and its σ with the doubt."""
        sd, shifts = np.exp(self._design(state.chosen) @ state.gamma), state.shifts
        centre = self.level + shifts[0] + shifts[1] * sd + self.ramps[:, LEVEL] @ shifts[2:]
        return centre, np.hypot(sd, self.doubt)

    def _maximise(self, state: _State, clean: Array, grow: bool) -> _State:
        """Takes a step of Fisher scoring for σ, the centre and the skew, on the `clean` rows."""
        mixture, chosen, gamma = state[:3]
        centre, sd = self._noise(state)
        exact, tail = self.cells.exact(mixture, centre, sd), mixture.tail
        firm = (tail + 1) / (tail * mixture.side(exact) ** 2 + exact**2)
        excess = np.minimum((firm * exact**2).mean(1) + (self.resolution / sd) ** 2 - 1, 8)
        # A row says the less about the noise, the more of its variance is doubt.
        own = np.maximum(1 - (self.doubt / sd) ** 2, 0)
        if grow and (new := self._next_covariate(chosen, clean * own, excess)) is not None:
            chosen, gamma = [*chosen, new], np.r_[gamma, np.zeros(len(_KNOTS) - 1)]
        design, prior = self._design(chosen), np.r_[1e-9, np.full(len(gamma) - 1, _SLOPE_PRIOR)]
        information = 2 * tail / (tail + 3) * (design.T * clean * own) @ design + np.diag(prior)
        change = np.linalg.solve(information, design.T @ (clean * own * excess) - prior * gamma)
        gamma = gamma + change / max(1, np.abs(design @ change).max() / 1.5)

        weights, new_sd = firm * (clean / sd**2)[:, None], np.exp(design @ gamma)
        gaps = (centre - self.level - state.anchor)[:, None] + sd[:, None] * exact
        typical, rises = np.exp(np.average(np.log(sd), weights=clean + 1e-9)), self.ramps[:, LEVEL]
        design = np.column_stack([np.ones(len(sd)), new_sd / typical - 1, rises - rises.mean(0)])
        prior = np.eye(design.shape[1]) * _SHIFT_PRIOR / typical**2
        information = (design.T * weights.mean(1)) @ design + prior
        b = np.linalg.solve(information, design.T @ (weights * gaps).mean(1))
        shifts = np.r_[state.anchor + b[0] - b[1] - rises.mean(0) @ b[2:], b[1] / typical, b[2:]]

        lean = clean @ ((firm * exact * np.abs(exact)).mean(1) - np.tanh(mixture.skew))
        skew = (lean + 3 * clean.sum() * mixture.skew) / (3 * clean.sum() + _SKEW_PRIOR)
        mixture = replace(mixture, skew=float(np.clip(skew, -_MOST_SKEW, _MOST_SKEW)))
        return state._replace(
            mixture=mixture.at(float(typical)), chosen=chosen, gamma=gamma, shifts=shifts
        )

    def _expect(self, state: _State, tails: Sequence[float]) -> tuple[_State, Array, Array]:
        """Returns the state at its best tail, the scores, and their posteriors."""
        rows, mixture, (centre, sd) = self.rows, state.mixture, self._noise(state)
        offsets = self.cells.offsets(centre)
        side = mixture.side(offsets)
        scores, spans = offsets / (sd * side), (self.high - self.low) / sd
        wide, u = spans > NARROW, np.clip((self.z - centre) / sd, -FARTHEST, FARTHEST)
        # In y's own units, so that the likelihoods of different scales compare.
        widths = spans if self.support.step else np.where(wide, spans, self.warp.slope(rows.y) / sd)
        spread = np.where(wide, np.minimum(spans, np.maximum(np.abs(scores), 1)), widths) / side
        # A far stray has a density in proportion to 1/size, however large the size.
        spread *= FARTHEST / np.maximum(np.abs(scores), FARTHEST)
        wrong = np.array(mixture.mistakes(scores, sd, np.isinf(spans)))
        wrong = wrong * spread * (np.abs(offsets) > self.least)
        # These count as strays, and alike on every scale. A code would else take a lump for itself.
        wrong[:, self.wrong] = [[1], [0], [0], [0]]
        ends = [(end[wide] - centre[wide]) / sd[wide] for end in (self.low, self.high)]
        options = []
        for law in (replace(mixture, tail=tail) for tail in tails):
            noise = law.density(u) * np.where(wide, 0, widths) * (np.abs(scores) < FARTHEST)
            noise[wide] = law.cdf(ends[1]) - law.cdf(ends[0])
            total = law.clean * noise * ~self.wrong + wrong.sum(axis=0) + 1e-300
            options.append((float(np.log(total).sum()) - _TAIL_PRIOR / law.tail, law, total))
        likelihood, law, total = max(options, key=lambda option: option[0])
        state = state._replace(mixture=law, likelihood=likelihood - self._cost(state))
        return state, scores, wrong / total

    def _next_covariate(self, chosen: list[int], clean: Array, excess: Array) -> int | None:
        """Returns a covariate of σ that would pay for itself, by a score test."""
        if len(chosen) == _MOST_COVARIATES:
            return None
        share = clean / (clean.sum() + 1e-9)
        centred = (self.ramps - np.tensordot(share, self.ramps, 1)).transpose(1, 2, 0)
        excess = excess - share @ excess
        slopes = centred @ (clean * excess)
        information = (centred * clean) @ centred.swapaxes(1, 2) * max(share @ excess**2, 0.5)
        steps = np.linalg.solve(
            information + _SLOPE_PRIOR * np.eye(slopes.shape[1]), slopes[..., None]
        )
        gains = (slopes * steps[..., 0]).sum(1) / 2
        gains[[*chosen, *[LEVEL] * self.even]] = 0
        return int(gains.argmax()) if gains.max() > self.toll * self.redundancy else None

    def _cost(self, state: _State) -> float:
        """Returns the price of the parameters. Half the rows or more cannot be mistakes."""
        mixture, chosen, gamma = state[:3]
        lumps = 1.5 * np.log(len(self.z)) * np.count_nonzero(mixture.lumps[:, 0])
        priors = _SLOPE_PRIOR * gamma[1:] @ gamma[1:] + _SKEW_PRIOR * mixture.skew**2
        return float(lumps + priors / 2 + self.toll * len(chosen) + (mixture.clean < 0.5) * 1e9)


def _codes(rows: Readings) -> Array:
    """Says which targets are one value many times over, far from the rest and from the expected."""
    values, own, counts = np.unique(rows.y, return_inverse=True, return_counts=True)
    span = np.ptp(np.quantile(values, [0.2, 0.8], method="nearest"))
    misses = np.abs(rows.y - rows.expected) - _FAR * rows.doubt
    return np.asarray((counts[own] >= _CODE_ROWS) & (misses > _CODE_SPANS * span) & (span > 0))


def _densest_half(values: Array) -> tuple[float, float]:
    """Returns the middle and the half-width of the shortest range that holds half the values."""
    ordered, half = np.sort(values), (len(values) + 1) // 2
    widths = ordered[half - 1 :] - ordered[: len(ordered) - half + 1]
    first = int(widths.argmin())
    return float(ordered[first + half // 2]), float(widths[first]) / 2.5
