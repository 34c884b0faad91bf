"""Everything between checked rows and the first training step."""

from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_artl.arrays import Array
from keras_artl.data.features import Encoder
from keras_artl.data.samples import Samples
from keras_artl.data.targets import TargetScale
from keras_artl.fitted import Record
from keras_artl.limits import MIN_ROWS
from keras_artl.maths import trimming
from keras_artl.selection.choose import Choice, Problem
from keras_artl.selection.result import Block, Selection
from keras_artl.settings import Settings
from keras_artl.training import inspection
from keras_artl.training.perceptrons import RATE, Family, initial_weights

# The search hands over trained members, which a full learning rate would scatter.
_AFTER_SEARCH = 0.3
_SIZE_MARGIN = 1.5

Searcher = Callable[[Problem, Settings, Callable[[float], None]], Choice]


class Start(NamedTuple):
    """A new record, starting weights if the network's own will not do, and a learning rate."""

    record: Record
    weights: list[list[Array]] | None
    rate: float


def pose(
    samples: Samples, settings: Settings, network: keras.Layer | None, initial: list[Array] | None
) -> Problem:
    """Scales the rows and checks the network against them. Nothing is trained."""
    for name, count in zip(samples.output_names, samples.counted.sum(axis=0), strict=True):
        if count < MIN_ROWS:
            raise ValueError(
                f"`y` needs at least {MIN_ROWS} usable targets, but {name!r} has {count} sample(s)."
            )
    bend = network is None and settings.domain is None
    encoder = Encoder.fit(samples.fields, samples.values, samples.used, settings.standardize, bend)
    outputs, profile = samples.y.shape[1], None
    if network is not None:
        encoder = _suited(encoder, inspection.expected_shape(network))
    domain = encoder.domain(corners(settings))
    if network is not None:
        profile = inspection.inspect(network, domain, outputs, settings, initial)
    targets = TargetScale.identity(outputs)
    if settings.standardize:
        targets = TargetScale.robust(samples.y, samples.counted)
    # Without a seed, `keras.utils.set_random_seed` decides, through NumPy's global generator.
    seed = np.random.randint(2**31) if settings.seed is None else settings.seed  # noqa: NPY002
    packed = encoder.pack_all(samples.values)
    return Problem(samples, packed, encoder, targets, domain, profile, seed)


def corners(settings: Settings) -> list[Array] | None:
    """Returns the user's Ω, if any."""
    return None if settings.domain is None else [np.array(corner) for corner in settings.domain]


def start(
    problem: Problem,
    settings: Settings,
    hashes: Array,
    search: Searcher,
    progress: Callable[[float], None],
) -> Start:
    """Settles λ, h, k and q, by a search where they are open."""
    samples, profile = problem.samples, problem.profile
    rate = RATE if profile is None else profile.rate
    counted = samples.counted.sum(axis=0)

    def record(targets: TargetScale, selection: Selection) -> Record:
        trimmed = counted - trimming.kept_count(selection.keeps, counted).numpy()
        recognition = (samples.fingerprint(hashes), hashes if samples.stream_batch else None)
        scaling = (problem.encoder, targets, samples.output_names)
        return Record(*scaling, selection, problem.seed, *recognition, trimmed)

    if settings.strength is not None and settings.keep is not None:
        order = settings.order or (2 if profile is None or profile.smooth else 1)
        family = "smooth" if profile is None else "network"
        block = Block(family, order, settings.power or 2.0, [settings.strength])
        selection = Selection([block], [settings.keep] * len(counted))
        weights = None if profile else [built_in_start(problem)]
        return Start(record(problem.targets, selection), weights, rate)

    choice = search(problem, settings, progress)
    made = record(choice.targets, choice.selection)
    made.report, made.calibration = choice.report, choice.calibration
    made.calibrated = made.cross_validated = choice.calibration is not None
    made.initial = profile.initial if profile else None
    if settings.keep is None:
        _set_small_outliers_aside(made, choice.report.flags, samples, choice.report.expected)
    return Start(made, choice.weights, rate * _AFTER_SEARCH)


def built_in_start(problem: Problem) -> list[Array]:
    """Returns new weights for the built-in network of a fit without a search."""
    random = np.random.default_rng(problem.seed)
    rows = random.choice(problem.samples.used, 1000)
    x = problem.encoder.unpack(tf.gather(problem.packed, rows)).numpy()
    return list(
        initial_weights(Family.named("smooth"), 1, x, problem.samples.y[rows], random).values()
    )


def _set_small_outliers_aside(
    record: Record, flags: Array, samples: Samples, expected: Array
) -> None:
    """Takes out of the data term those flagged targets that are no larger than some good ones.

    Flags are in local noise sd, but the trimmed loss ranks by size. Left in, such a target would
    be kept, and a good row where the noise is large would be trimmed in its place.
    """
    sizes = np.where(samples.counted, np.abs(samples.y - expected), 0)
    small = flags & (sizes < _SIZE_MARGIN * np.where(flags, 0, sizes).max(axis=0))
    if small.any():
        record.set_aside = small
        record.trimmed = np.maximum(record.trimmed - small.sum(axis=0), 0)


def _suited(encoder: Encoder, wanted: tuple[int | None, ...] | None) -> Encoder:
    """Returns an encoder whose rows have the shape that the network has declared."""
    for option in (encoder, encoder.without_markers()):
        if wanted is None or tf.TensorShape(wanted).is_compatible_with(option.shape):
            return option
    names = ", ".join(encoder.names[:12]) + (", …" if len(encoder.names) > 12 else "")
    raise ValueError(
        f"`network` takes rows of shape {wanted}, but `x` is encoded to shape {encoder.shape} "
        f"({names}). Change its `Input`, or leave that out so that the network is built to fit."
    )
