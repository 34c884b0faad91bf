"""The course of one final fit: its batches, its length and rate, and the rows that judge it."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import tensorflow as tf

from keras_artl.arrays import Array
from keras_artl.data import tensors
from keras_artl.data.holdout import Holdout
from keras_artl.data.rows import Rows
from keras_artl.data.source import Source
from keras_artl.families import stacks
from keras_artl.optimizer import SGSD
from keras_artl.result import FitResult
from keras_artl.search.watch import Watch
from keras_artl.settings import FitOptions, Settings
from keras_artl.training import callbacks
from keras_artl.training.feeds import Feed, Held, Layout, Streamed

# A search, a head start or an earlier fit hands over trained members, which a full rate scatters.
_RATE_WHEN_TRAINED = 0.3
# Under a higher rate, one small batch moves the predictions by more than the noise that is kept.
_HIGHEST_SMALL_BATCH_RATE = 0.004
# A rate that may never be annealed is lower, or the fit would end on a noisy step.
_RATE_UNCOOLED = 0.2
# A fit that finds its own length ends after this many steps, or this many epochs if that is more.
_MOST_STEPS, _MOST_EPOCHS = 30_000, 50
# For a stream that does not say how long it is.
_GUESSED_STEPS = 2000
# The smallest batches: Keras's default, for which large networks are made, and a table's.
_NETWORK_BATCH, _TABLE_BATCH = 32, 128
_WITNESSES = 1000


class Course:
    """Decides what trains the network, and what is withheld to choose λ and h as it goes.

    Attributes:
        result: The fit that is in training.
        feed: The batches.
        epochs: The last epoch, unless the watch ends the fit earlier.
        validation: The user's validation rows.
        watch: Chooses whatever is automatic, where no search has done so on these very rows.
    """

    def __init__(
        self,
        result: FitResult,
        rows: Rows,
        validation: Source | None,
        settings: Settings,
        options: FitOptions,
        replica_count: int,
    ) -> None:
        if result.plan.once and validation is not None:
            result = replace(result, plan=replace(result.plan, saw_all=True))
        elif result.plan.saw_all and not result.plan.tuned:
            # No row is left that could be held out.
            result = result.fine_tuning()
        plan, source = result.plan, rows.source
        self.result, self._rows, self._settings, self._options = result, rows, settings, options
        names = result.output_names
        self.validation = result.rows(validation.with_outputs(names)) if validation else None
        searched = result.selection.rows * bool(result.selection.candidates)
        self._chooses = settings.searches and plan.once and not (plan.tuned or searched)
        self._withholds = self._chooses and validation is None
        self._open_ended = self._chooses and options.epochs is None
        # The trimmed loss has many optima. A table gets a head start, and other inputs a warm-up.
        fresh = result.calibration is None and tensors.are_inputs(source.fields)
        warms_up = self._chooses or (fresh and settings.keep != 1)
        watched = warms_up or (settings.keep is None and bool(plan.tuned or source.stream))
        self._holdout = Holdout(source) if self._withholds or (watched and source.stream) else None
        self._trained = rows
        if self._withholds:
            self._trained = replace(rows, source=source.without(self._withhold(source)))
            self._trained.source.require(1, "Training, beside the rows that are held out,")

        smallest = _NETWORK_BATCH if plan.once else _TABLE_BATCH
        layout = Layout.of(self._trained.source, options, replica_count, smallest)
        self.feed: Feed = Streamed(layout, rows, self._withhold)
        if not source.stream:
            data, used = result.training_tensors(self._trained), self._trained.source.used
            self.feed = Held(layout, data, used, result.seed if options.shuffle else None)
        steps = self.feed.steps or math.inf
        usual = max(1, math.ceil(layout.total(None, searched) / steps))
        if self._open_ended:
            usual = max(_MOST_EPOCHS, math.ceil(_MOST_STEPS / steps))
        self.epochs = usual if options.epochs is None else options.epochs

        self._optimizer: SGSD | None = None
        self._peak, self._cooling, self.watch = 0.0, False, None
        if watched:
            length: float = (self.epochs - options.initial_epoch) * (self.feed.steps or 0)
            # After a search, or in fine-tuning, every step is one of the last.
            length = math.inf if self._open_ended else (length or _GUESSED_STEPS) * warms_up
            open_to = settings if self._chooses else replace(settings, strength=0.0)
            trained = result.calibration is not None
            self.watch = Watch(self, open_to, result.strengths, plan.once, length, trained)

    @property
    def form(self) -> object:
        """What the trace of a step depends on."""
        return self.feed.layout, bool(self.watch), self._settings.keep is None

    def trimming(self) -> tuple[tf.Tensor, Array]:
        """Returns `FitResult.trimming` of the rows that ξ stands for: all, or a window's."""
        if isinstance(self.feed, Held):
            return self.result.trimming(self._trained, self.feed.data)
        rows = self._trained.take(np.resize(self._trained.source.used, self.feed.layout.used))
        return self.result.trimming(rows, rows.tensors())

    def schedule(self, optimizer: SGSD, usual_rate: float, first_epoch: int) -> None:
        """Anneals the learning rate over the epochs, or holds it until their number is known."""
        plan, steps = self.result.plan, self.feed.steps
        peak = plan.rate or usual_rate
        if plan.once and (self._chooses or plan.ahead):
            peak = min(peak, _HIGHEST_SMALL_BATCH_RATE)
        if self.result.selection.candidates or plan.ahead or plan.tuned:
            peak *= _RATE_WHEN_TRAINED
        if callbacks.sets_learning_rate(self._options.callbacks):
            optimizer.anneal(peak, 0)
        elif steps and not self._open_ended:
            optimizer.anneal(peak, self.epochs * steps, first_epoch * steps)
        else:
            self._optimizer, self._peak = optimizer, peak
            optimizer.hold(peak if self._open_ended else peak * _RATE_UNCOOLED)

    def reporter(self, report: Callable[[float], None]) -> Callable[[float], None]:
        """Returns `report`, told the watch's guess of the share that is done if that is better."""
        watch = self.watch
        return (lambda _: report(watch.share)) if watch and self._open_ended else report

    def judged(self) -> FitResult:
        """Returns the result, with a calibration and a report that describe the present weights."""
        result, unseen, watch = self.result, self._unseen(), self.watch
        if self._chooses and watch and watch.keeps and unseen:
            selection, fixed = result.selection, self._settings.strength
            strength = float(watch.strengths[0]) if fixed is None else fixed
            blocks, held = [replace(selection.blocks[0], strengths=[strength])], unseen.source.used
            selection = replace(selection, blocks=blocks, keeps=watch.keeps, rows=len(held))
            result = replace(result, selection=selection)
        rows, holdout, stream = self._rows, self._holdout, self._rows.source.stream
        if holdout and stream:
            # An augmented row that only its features tell from others has twins in training.
            unseen = self.validation if stream.varies and not holdout.by_target else unseen
            if result.evidence is None:
                rows = result.rows(replace(holdout.source, stream=stream))
        return result.judged(rows, unseen, self._settings)

    # What the watch asks.

    def expect(self, rows: Rows) -> Array:
        """Predicts with the present weights."""
        return self.result.expect(rows)

    def witnesses(self) -> tuple[Rows, Rows]:
        """Returns some rows that the network trains on, and the best rows to judge it by."""
        random = np.random.default_rng(0)
        seen = self._trained.take(self._trained.sample(random, _WITNESSES))
        unseen = self._unseen() if self._chooses else None
        if unseen is None and self._holdout:
            unseen = self.result.rows(self._holdout.source)
        if unseen is None or not unseen.source.counted.any(axis=0).all():
            return seen, seen
        unseen = unseen.take(unseen.sample(random, 2 * _WITNESSES))
        # The start of a stream need not be like the rest.
        return unseen if self._holdout and self._rows.source.stream else seen, unseen

    def checkpoint(self) -> Callable[[], None]:
        """Returns a function that brings the present weights back."""
        return stacks.keep(self.result.network.weights)

    def slow_down(self) -> None:
        """Halves the learning rate, unless that is being annealed or is the user's."""
        if self._optimizer and not self._cooling:
            self._peak /= 2
            self._optimizer.hold(self._peak)

    def cool(self, steps: float) -> int:
        """Anneals over about so many steps, in whole epochs. Returns how many there are."""
        each, self._cooling = self.feed.steps or 1, True
        whole = each * math.ceil(steps / each)
        if self._optimizer:
            self._optimizer.anneal(self._peak, whole)
        return whole

    def _withhold(self, source: Source) -> Array:
        held = self._holdout.admit(source) if self._holdout else np.zeros(len(source.y), bool)
        return np.asarray(held & self._withholds)

    def _unseen(self) -> Rows | None:
        if self._holdout and self._withholds:
            return self.result.rows(self._holdout.source)
        return self.validation
