"""What every way of choosing a fit's start is given."""

from typing import NamedTuple

from keras_artl.data.rows import Rows
from keras_artl.diagnostics import panel
from keras_artl.families.learner import Learner
from keras_artl.maths.variation import Sampler
from keras_artl.search.scout import Sighting, scout
from keras_artl.settings import Settings


class Problem(NamedTuple):
    """Checked and scaled rows, what is to learn them, and how.

    A fit `converges` unless the user has counted out its epochs.
    """

    rows: Rows
    learner: Learner
    settings: Settings
    seed: int
    converges: bool = True

    @property
    def sampler(self) -> Sampler:
        """Of the penalty's points."""
        return self.rows.encoder.sampler(self.settings.domain, self.seed)

    def sightings(self, sample: Rows, curved: bool) -> list[Sighting]:
        """Returns what the scout sees of each output."""
        outputs = enumerate(panel.readings(sample, sample.source.y))
        bounds = self.settings.bounds_of
        return [scout(own.take(rows), bounds(n), curved, self.seed) for n, (own, rows) in outputs]
