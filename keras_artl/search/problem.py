"""What every way of choosing a fit's start is given."""

from dataclasses import replace
from typing import Any, NamedTuple

from keras_artl.data.rows import Rows
from keras_artl.data.source import Source
from keras_artl.diagnostics import panel
from keras_artl.families.learner import Learner, Plan, Suited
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
    plan: Plan
    converges: bool = True

    @classmethod
    def of(
        cls, source: Source, suited: Suited, settings: Settings, seed: int, converges: bool = True
    ) -> Problem:
        """Scales the rows. Its `standardize` then says only whether the targets may be rescaled."""
        learner, encoder, targets, plan = suited
        settings = replace(settings, standardize=plan.scaled[-1])
        return cls(Rows.of(source, encoder, targets), learner, settings, seed, plan, converges)

    @property
    def sampler(self) -> Any:
        """Of the penalty's points."""
        return self.rows.encoder.sampler(self.settings.domain, self.seed)

    def sightings(self, sample: Rows, curved: bool) -> list[Sighting]:
        """Returns what the scout sees of each output."""
        outputs = enumerate(panel.readings(sample, sample.source.y))
        bounds = self.settings.bounds_of
        return [scout(own.take(rows), bounds(n), curved, self.seed) for n, (own, rows) in outputs]
