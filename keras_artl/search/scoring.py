"""Scores the candidates' out-of-fold predictions, and picks the mix of them that scores best."""

from dataclasses import dataclass

import numpy as np

from keras_artl.arrays import Array
from keras_artl.data.targets import TargetScale

_RESAMPLES, _PICKS = 5, 4


@dataclass(frozen=True, eq=False)
class Scorer:
    """A loss on the rows. Predictions are in the members' units, as (candidates, rows, outputs).

    Attributes:
        targets: Those units.
        y: The targets, in the user's.
        slopes: What turns a miss into the members' units. All candidates share them, or one could
            shrink its errors by predicting too much.
        weights: Of the targets; zero for a flagged one.
        reach: The miss at which an `absolute` loss stops growing, and a squared one turns straight.
        absolute: Whether the loss is that.
    """

    targets: TargetScale
    y: Array
    slopes: Array
    weights: Array
    reach: Array
    absolute: bool

    def errors(self, predictions: Array, times: Array | float = 1) -> Array:
        """Returns each candidate's mean loss, with each row counted so many `times`."""
        means = self.targets.bounded(self.targets.decode(predictions))
        sizes, weights = np.abs(means - self.y) * self.slopes, self.weights * times
        losses = (np.minimum if self.absolute else nearly_squared)(sizes, self.reach)
        return np.asarray(
            np.einsum("cnk,nk->c", np.where(weights > 0, losses, 0), weights) / weights.sum()
        )

    def blend(self, predictions: Array, doubts: Array, random: np.random.Generator) -> list[int]:
        """Picks candidates one at a time, with repeats, so that their mean has the least error.

        Doing so under several reweightings of the rows keeps a lucky candidate from taking all.
        `doubts` are the shares by which the candidates' errors are raised.
        """
        every = []
        for times in random.gamma(2, size=(_RESAMPLES, len(self.y), 1)):
            picks: list[int] = []
            for count in range(1, _PICKS + 1):
                means = (predictions[picks].sum(0) + predictions) / count
                doubt = 1 + (doubts[picks].sum() + doubts) / count
                picks.append(int((self.errors(means, times) * doubt).argmin()))
            every += picks
        return sorted(every)[1::2]


def nearly_squared(sizes: Array, reach: Array) -> Array:
    """Returns squares that go on as straight lines past `reach`."""
    within = np.minimum(sizes, reach)
    return np.asarray(within * (2 * sizes - within))
