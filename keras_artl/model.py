"""The outlier-robust regressor."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import replace
from typing import Any, NoReturn

import keras
import numpy as np
import tensorflow as tf

from keras_artl.arrays import Array, Nest
from keras_artl.course import Course
from keras_artl.data.columns import read_index
from keras_artl.data.identity import Identity
from keras_artl.data.reading import Known, read_training, same_columns, scan_features, windows
from keras_artl.data.rows import MOST_SAMPLED, Batch, Rows
from keras_artl.data.source import Source
from keras_artl.diagnostics import panel
from keras_artl.diagnostics.calibration import Calibration
from keras_artl.diagnostics.explanation import Explanation
from keras_artl.diagnostics.report import OutlierReport
from keras_artl.families import anatomy, learner_for, stacks
from keras_artl.families.learner import Form
from keras_artl.limits import check_count, check_number
from keras_artl.optimizer import SGSD
from keras_artl.result import FitResult
from keras_artl.saving import archives, export, format
from keras_artl.saving.files import AnyPath
from keras_artl.search.choose import Choice, choose
from keras_artl.search.problem import Problem
from keras_artl.selection import Selection
from keras_artl.settings import FitOptions, Settings, refuse
from keras_artl.training import callbacks as watching
from keras_artl.training import optimizers, replicas, step
from keras_artl.training.epochs import Evaluation, Training
from keras_artl.training.feeds import Layout
from keras_artl.training.logs import Logs
from keras_artl.training.progress import Progress
from keras_artl.training.xi import Xi


@keras.saving.register_keras_serializable(package="keras_artl")
class ARTLModel(keras.Model):
    """Regression for targets of which some are wrong. It minimises ½T_h(y − f(x)) + λC_{k,q}(f).

    Args:
        network: Any Keras model that gives one number for each output. It
            holds the trained weights after `fit`. Without one, the model
            builds networks to suit the data.
        strength: λ, the weight of the penalty on the function's derivatives, or "auto".
        keep: h/n, the share of rows to trust, from 0.5 to 1, or "auto".
        order: k, the order of the penalised derivative, or "auto".
        power: q, the power of that derivative, or "auto".
        max_keep: The most that an automatic `keep` may be.
        samples: How many points estimate the penalty at each step.
        domain: Ω as (lower, upper) in x's units. By default, the box around the data.
        bounds: The range of a valid target, such as `(0, None)`, or "auto". Predictions and
            intervals stay inside it, and a target outside a stated one is wrong.
        standardize: Whether to scale x and y inside the model, or only the "targets". "auto" leaves
            alone what the network prepares itself, and suits y to the range of its last layer.
        trainable_xi: Whether the optimizer trains ξ like a weight, as the paper's authors do.
        save_report: Whether saved files and pickles hold the report on the training rows, and ξ.
            They then hold every training target and index label.
        seed: Fixes the folds, the shuffling, the points and the built-in network's weights.

    Example:
        >>> import numpy as np
        >>> x = np.linspace(0, 1, 50)
        >>> y = np.where(np.arange(50) % 10 == 3, -9999, 2 * x)
        >>> model = ARTLModel(strength=0.1, keep=0.9, seed=0)
        >>> history = model.fit(x, y, verbose=0)
        >>> model.predict([0.5]).round(1).item(), int(model.outliers().mask.sum())
        (1.0, 5)
    """

    def __init__(
        self,
        network: keras.Layer | None = None,
        *,
        strength: float | str = "auto",
        keep: float | str = "auto",
        order: int | str = "auto",
        power: float | str = "auto",
        max_keep: float = 1.0,
        samples: int = 16,
        domain: Any = None,
        bounds: Any = "auto",
        standardize: bool | str = "auto",
        trainable_xi: bool = False,
        save_report: bool = False,
        seed: int | None = None,
        name: str | None = None,
    ) -> None:
        settings = Settings.checked(locals())
        # float32 even under a mixed-precision policy; `autocast` would round raw float64 inputs.
        super().__init__(name=name, dtype="float32", autocast=False)
        # Keras can neither resize nor drop what it tracks, so it tracks only a user's network.
        self._settings, self._learner, self._given = settings, learner_for(network), network
        self._result: FitResult | None = None
        self.history: Any = None
        self._xi = Xi(settings.trainable_xi)
        # While training, gives the result as it stands.
        self._judge: Callable[[], FitResult] | None = None
        # Rows that a loaded fit may turn out to be of, and so can report on.
        self._likely_rows: Source | None = None
        # Between `from_config` and the loading of its weights: the form of the fit, its network.
        self._awaited = _Awaited(None, network)
        # The data shapes the model, so `fit` and `load_weights` both have to work before that.
        self.built = True
        ARTLModel.compile(self)

    def compile(
        self, optimizer: Any = None, loss: Any = None, *, metrics: Any = None, **kwargs: Any
    ) -> None:
        """Sets the optimizer, which is `SGSD()` by default, and further metrics. Optional."""
        if loss is not None or kwargs.get("loss_weights") is not None:
            raise ValueError(
                "`ARTLModel` minimises its own trimmed loss, so `loss` and `loss_weights` would be "
                f"ignored. Leave them out, or log a loss through `metrics`. Received: {loss!r}."
            )
        with self.distribute_strategy.scope():
            logs, self._default_sgsd = Logs(metrics, getattr(self, "_logs", None)), SGSD()
            chosen = self._default_sgsd if optimizer in (None, "sgsd", "SGSD") else optimizer
            network, scales = self._learner.network, kwargs.get("auto_scale_loss", True)
            if network is not None and scales and anatomy.computes_in_float16(network):
                chosen = optimizers.loss_scaled(chosen)
            super().compile(chosen, metrics=logs.given or None, **kwargs)
        logs.compiled = super().metrics[1:2] if logs.given or kwargs.get("weighted_metrics") else []
        self._logs: Logs = logs
        self._rates = optimizers.Rates()

    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int | None = None,
        verbose: Any = "auto",
        callbacks: Any = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: bool = True,
        class_weight: None = None,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: Any = 1,
        groups: Any = None,
    ) -> keras.callbacks.History:
        """Chooses whatever is "auto", then trains. Arguments mean what they mean in Keras.

        Without `epochs` it trains to convergence. `epochs`, `batch_size` and `callbacks` apply to
        the final fit, not to the search. Rows with equal `groups` share a fold of the search. A
        second fit continues on the same rows. On others it fine-tunes if it is given `epochs`, and
        otherwise starts afresh. Any error leaves the model as it was.
        """
        options = FitOptions.checked(locals())
        data = read_training(
            *(x, y, sample_weight, groups, validation_data, validation_split),
            *(steps_per_epoch, validation_steps),
            expect=functools.partial(self._expected, options),
            exchange=replicas.exchange(self.distribute_strategy),
        )
        return self._fit(*data, options)

    def _expected(self, options: FitOptions, x: Any, streamed: bool) -> Known:
        """Returns the fields to read: the present fit's if this one goes on from it."""
        earlier = self._result
        if earlier and options.epochs is not None and earlier.accepts(self._settings):
            known = earlier.encoder.fields
            if same_columns(known, x):
                return known, None
        return self._learner.inputs(x, self._settings, streamed), None

    def _fit(
        self,
        source: Source,
        held_out: Source | None,
        options: FitOptions,
        search: Callable[[Problem, Progress], Choice] = choose,
    ) -> keras.callbacks.History:
        """Encodes, searches, trains and calibrates. The tuner brings a `search` of its own."""
        settings, strategy = self._settings, self.distribute_strategy
        progress = Progress(options.verbose if replicas.is_chief(strategy) else 0)
        settings.check_outputs(source.y.shape[1])
        if not self.trainable:
            raise ValueError("This model is frozen. Set `trainable = True` to fit it.")
        with self._all_or_nothing() as undo, step.full_precision():
            resumed = watching.restore_backup(self, options.callbacks)
            earlier, rate = self._result, self._rates.wanted(self.optimizer)
            further = continued = None
            if earlier and search is choose and earlier.accepts(settings):
                further = continued = earlier.continued(source, resumed is not None)
                if not (continued or resumed is not None or options.epochs is None):
                    further = earlier.tuned(source)
            if further:
                result, rows = further
            elif resumed is not None:
                raise ValueError(
                    "The folder of `BackupAndRestore` holds an unfinished fit on other rows, or "
                    "with other settings. Pass the same again, or delete the folder."
                )
            else:
                before = (earlier.initial, earlier.plan) if earlier else (None, None)
                with strategy.scope():
                    suited = self._learner.suit(source, settings, *before)
                undo.callback(stacks.keep(self.variables))  # The network may be newly built.
                seed = settings.drawn_seed()
                problem = Problem.of(source, suited, settings, seed, options.epochs is None)
                searched = min(len(source.used), MOST_SAMPLED) * settings.searches
                layout = Layout.of(source, options, 1)
                progress.after = layout.cost(layout.total(options.epochs, searched))
                choice, identity, rows = _agreed(
                    strategy, problem.rows, lambda: search(problem, progress)
                )
                with strategy.scope():
                    result = FitResult.starting(choice, problem, identity, settings)
            # Other rows get the optimizer as it was given, unless the epochs count on.
            anew = not (continued or (further and options.initial_epoch))
            if anew:
                optimizers.set_rate(self.optimizer, rate)

            # From here on, callbacks see the new result.
            course = Course(
                result, rows, held_out, settings, options, strategy.num_replicas_in_sync
            )
            self._result, self._judge = course.result, course.judged
            self._rates = optimizers.Rates(rate)
            try:
                logs = self._train(course, options, resumed, anew, not continued, progress)
            except KeyboardInterrupt:
                # As in Keras, Ctrl-C keeps the training so far, unless that would cost another fit.
                if further or earlier is None:
                    self._conclude()
                    undo.pop_all()
                raise
            self._conclude()
        progress.finish(logs)
        return self.history

    def _train(
        self,
        course: Course,
        options: FitOptions,
        resumed: int | None,
        anew: bool,
        new_rows: bool,
        progress: Progress,
    ) -> dict[str, float]:
        """Readies ξ and the optimizer, and runs the epochs. Returns the last logs."""
        result, xi, feed = self._fitted(), self._xi, course.feed
        lands = self._sgsd.lands(xi)
        with self.distribute_strategy.scope():
            if new_rows or not xi.started or feed.layout.short:
                threshold = xi.threshold.numpy() if lands and not new_rows else None
                xi.start(*course.trimming(), threshold)
            variables = self.trainable_variables
            self.optimizer = optimizers.built_for(self.optimizer, variables, anew)
            self._logs.build(len(result.output_names))
        epochs = range(resumed or options.initial_epoch, course.epochs)
        size = sum(np.prod(weight.shape) for weight in self.weights)
        progress.after = feed.layout.cost(len(epochs) * (feed.steps or 0), size)
        progress.begin_training()
        watchers = watching.for_fit(self, options, self._logs.names, course.epochs, feed.steps)
        self.stop_training = False
        watchers.on_train_begin()
        if optimizers.rate_of(self.optimizer) == "auto":
            course.schedule(self._sgsd, self._learner.rate, epochs.start)
        refresh = functools.partial(xi.refresh, lands, xi.values.shape[1])
        training = result.traces.get(
            "train",
            lambda: Training(self, feed.layout, result.encoder.unpack, refresh),
            *(self.optimizer, self._logs, xi.values),
            settings=(course.form, self.run_eagerly, self.jit_compile, self._sgsd.automatic),
        )
        validate = self._validator(held, options, watchers) if (held := course.validation) else None
        report = course.reporter(progress.training)
        logs = training.run(feed, epochs, watchers, validate, report, course.watch)
        if epochs:
            self.optimizer.finalize_variable_values(self.trainable_variables)
        watchers.on_train_end(logs)
        return logs

    def _conclude(self) -> None:
        """Calibrates on the trained weights, and leaves training."""
        self._result, self._judge = self._current(), None
        self._rates = replace(self._rates, left=optimizers.rate_of(self.optimizer))

    def train_step(self, data: Batch) -> dict[str, tf.Tensor]:
        """Takes one SGSD step on a batch of standardised, numbered rows."""
        result, logs = self._fitted(), self._logs
        members, guide = result.members, data.guide
        compiled = step.compiler(self.jit_compile and self._learner.compilable)
        strengths = result.strengths if guide is None else guide.strengths
        sampler = result.encoder.sampler(self._settings.domain, result.seed)
        points = sampler.draw(self._settings.samples, data.step, data.x)
        with tf.GradientTape() as tape:
            mine, regularisers = compiled(members.on_batch)(replicas.share(data.x))
            # HOVR: k nested tapes at the uniform points.
            variation = compiled(members.variation)(points)
            penalty = tf.reduce_sum(strengths * variation) + regularisers + members.restraint()
        predictions = replicas.gather(mine, axis=1)
        residuals = result.targets.link().residuals(data.y, predictions)
        residuals = step.by_row(tf.where(data.counted, residuals, 0.0))
        shares = tf.tile(data.weights / (data.mean_size * result.form.outputs), [1, members.size])

        # ξ absorbs the residuals of the trimmed rows, and θ is pulled by what it leaves.
        within = None if guide is None else guide.keeps(data, predictions)
        absorbed = self._sgsd.update_xi(self._xi, data.rows, residuals, shares, within)
        is_kept, left, xi_gradients = absorbed
        pull = 2 * left if guide is None else guide.pull(data, left, residuals)
        pull = step.by_member(shares * pull, members.size)
        variables = result.network.trainable_variables
        step.descend(self.optimizer, tape, variables, mine, pull, penalty, xi_gradients)

        mean = tf.reduce_mean(predictions, 0)
        logs.compare(data, mean, result.targets, training=True)
        trimmed = tf.reduce_sum(shares * tf.square(tf.where(is_kept, residuals, 0.0)))
        # A NaN prediction would count as trimmed, and divergence would pass unseen.
        loss = (trimmed / 2 + penalty) / members.size + 0 * tf.reduce_sum(mean)
        return {"loss": logs.loss(loss), "variation": logs.variation(tf.reduce_mean(variation))}

    def test_step(self, data: Batch) -> dict[str, tf.Tensor]:
        """Adds a batch to the metrics, which are exact only once all rows are in."""
        result = self._fitted()
        mean = tf.reduce_mean(result.members.at(data.x), 0)
        self._logs.compare(data, mean, result.targets, training=False)
        return {}

    def evaluate(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        verbose: Any = "auto",
        sample_weight: Any = None,
        steps: int | None = None,
        callbacks: Any = None,
        return_dict: bool = False,
        **kwargs: None,
    ) -> Any:
        """Returns ½T_h at the model's `keep`, `trimmed_loss`, and any further metrics."""
        refuse(**kwargs)
        data = (rows.tensors() for rows in self._fitted().scan(x, y, sample_weight, steps))
        watchers = watching.for_call(self, callbacks, int(verbose == "auto") or verbose)
        logs = self._evaluate(data, batch_size, watchers)
        return logs if return_dict else list(logs.values())

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: Any = "auto",
        steps: int | None = None,
        callbacks: Any = None,
    ) -> Array:
        """Returns float64 predictions shaped (rows, outputs), in y's units. It prints nothing."""
        result = self._fitted()
        size = None if batch_size is None else check_count("batch_size", batch_size, 1)
        if not callbacks:
            return result.predict_on(x, None, size, steps)[0]
        watchers = watching.for_call(self, callbacks, 0)
        watchers.on_predict_begin()
        watchers.on_predict_batch_begin(0)
        (predictions,) = result.predict_on(x, None, size, steps)
        watchers.on_predict_batch_end(0, {"outputs": predictions})
        watchers.on_predict_end()
        return predictions

    def call(self, inputs: Any) -> tf.Tensor:
        """Returns differentiable predictions for raw tensors: one, or a dict of them by column."""
        result = self._fitted()
        return result.serve(result.encoder.conform(inputs))[0]

    def predict_interval(self, x: Any, coverage: float = 0.9) -> tuple[Array, Array]:
        """Returns bounds, shaped like `predict(x)`, that hold a clean observation that often."""
        result = self._current()
        if not result.calibrated or result.calibration is None:
            raise RuntimeError(
                "Intervals need residuals of rows that the network has not seen. Call "
                "`calibrate(x, y)` with such rows, pass `validation_data` or `validation_split` to "
                "`fit`, or leave `strength` or `keep` automatic."
            )
        multiples = result.calibration.multiples(check_number("coverage", coverage, 1e-9, 1 - 1e-9))
        _, lower, upper = result.predict_on(x, multiples)
        return lower, upper

    def calibrate(self, x: Any, y: Any = None, sample_weight: Any = None) -> None:
        """Takes the noise and the interval widths from rows not used in training, dirty or not."""
        result = self._current()
        rows = result.read(x, y, sample_weight)
        calibration = Calibration.on_unseen(result.judges, rows, result.expect(rows))
        self._result = result.with_noise(calibration, calibrated=True)

    def outliers(self, x: Any = None, y: Any = None, sample_weight: Any = None) -> OutlierReport:
        """Reports on the training rows, or on new ones if given."""
        result = self._current()
        if x is not None or y is not None:
            parts = result.scan(x, y, sample_weight)
            reports = [panel.report_new(result.judges, rows, result.expect(rows)) for rows in parts]
            return OutlierReport.joined(reports)
        if result.report is not None:
            return result.report
        if found := self._likely_rows and result.identity.find(self._likely_rows):
            rows = result.rows(found[0])
            return panel.report(result.judges, rows, result.expect(rows))
        raise RuntimeError(
            "This model holds no training rows: it learned from a stream, or was loaded from a "
            "file without them. Pass the rows, as in `outliers(x, y)` or `outliers(dataset)`, or "
            "make the model with `save_report=True` before saving it."
        )

    def explain(self, x: Any) -> Explanation:
        """Returns each column's contribution to each prediction, in y's units."""
        result = self._fitted()
        return result.explain(scan_features(x, result.encoder.fields, None), read_index(x))

    def predict_on_batch(self, x: Any) -> Array:
        """Returns `predict(x)`."""
        return self.predict(x)

    def test_on_batch(
        self, x: Any, y: Any = None, sample_weight: Any = None, return_dict: bool = False
    ) -> Any:
        """Returns `evaluate(x, y)`."""
        return self.evaluate(x, y, None, 0, sample_weight, return_dict=return_dict)

    def train_on_batch(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Refuses: trimming ranks each row among all the others."""
        raise NotImplementedError(
            "Trimming needs all the rows, so train with `fit`. For a loop of your own, add "
            "`keras_artl.hovr` to your loss."
        )

    @property
    def selection(self) -> Selection:
        """The settings in use, and the scores behind them."""
        return self._fitted().selection

    @property
    def feature_names(self) -> list[str]:
        """What the network receives along the last axis."""
        return self._fitted().encoder.names

    @property
    def network(self) -> keras.Layer | None:
        """The network, which works in standardised units. The built-in one exists after `fit`."""
        return (self._result or self._awaited).network

    @property
    def xi(self) -> Any:
        """ξ: a variable shaped (training rows, members × outputs), in standardised units."""
        return self._xi.values

    # What Keras asks of a model. The answers come from the present result.

    @property  # type: ignore[misc]
    def layers(self) -> list[keras.Layer]:
        return [] if self.network is None else [self.network]

    @property
    def variables(self) -> list[keras.Variable]:
        return [v for layer in self.layers for v in layer.variables] + self._xi.trained

    @property
    def weights(self) -> list[keras.Variable]:
        return [w for layer in self.layers for w in layer.weights] + self._xi.trained

    @keras.Model.trainable.setter  # type: ignore[attr-defined]
    def trainable(self, value: bool) -> None:
        keras.Model.trainable.fset(self, value)  # type: ignore[attr-defined]
        for part in (*self.layers, *self._xi.trained):
            part.trainable = value

    @property
    def metrics(self) -> list[keras.Metric]:
        logs = self._logs
        own = [metric for metric in super().metrics[1:] if metric.name != "compile_metrics"]
        return [logs.loss, logs.variation, logs.trimmed, *logs.compiled, *own]

    @property
    def metrics_names(self) -> list[str]:
        """The names of what `evaluate` returns."""
        groups = (getattr(m, "metrics", [m]) for m in self._test_metrics())
        return [metric.name for group in groups for metric in group]

    def compute_output_spec(self, inputs: Any) -> keras.KerasTensor:
        form = self._form() or self._fitted().form
        return keras.KerasTensor((keras.tree.flatten(inputs)[0].shape[0], form.outputs), "float64")

    def get_weights(self) -> list[Array]:
        """Returns the network's weights, followed by three arrays that hold ξ."""
        return [w for layer in self.layers for w in layer.get_weights()] + self._xi.state()

    def set_weights(self, weights: list[Array]) -> None:
        """Sets what `get_weights` returned."""
        variables = [w for layer in self.layers for w in layer.weights]
        if len(weights) != len(variables) + 3:
            raise ValueError(
                f"`weights` must be the {len(variables) + 3} arrays of `get_weights`. Received: "
                f"{len(weights)}. To move a fit to another model, use `save_weights`."
            )
        stacks.assign(variables, weights[:-3])
        self._xi.restore(*weights[-3:])

    # Saving.

    def export(
        self,
        filepath: AnyPath,
        format: str = "tf_saved_model",
        verbose: Any = None,
        input_signature: None = None,
        **kwargs: None,
    ) -> None:
        """Writes a SavedModel for TF Serving to a local folder. It prints nothing."""
        refuse(input_signature=input_signature, **kwargs)
        if format != "tf_saved_model":
            raise ValueError(f"`format` must be 'tf_saved_model'. Received: {format!r}.")
        export.write(self._current(), filepath)

    def save(
        self, filepath: Any, overwrite: bool = True, zipped: Any = None, **kwargs: Any
    ) -> None:
        """Saves a `.keras` file. If that fails, the previous file stays whole."""
        archives.save(functools.partial(super().save, **kwargs), filepath, overwrite, zipped)

    def save_weights(
        self, filepath: Any, overwrite: bool = True, max_shard_size: None = None
    ) -> None:
        """Saves the whole fit but for the constructor's arguments, as safely as `save`."""
        if max_shard_size is not None:
            raise ValueError("A fit is saved as one file, so leave `max_shard_size` out.")
        archives.save_weights(super().save_weights, filepath, overwrite)

    def load_weights(self, filepath: Any, skip_mismatch: bool = False, **kwargs: Any) -> None:
        """Takes the fit in a file. If that fails, the model stays as it was."""
        archives.check(filepath)
        with self._all_or_nothing():
            super().load_weights(filepath, skip_mismatch, **kwargs)

    def save_own_variables(self, store: MutableMapping[str, Any]) -> None:
        """Stores all but a user's network, which Keras stores."""
        contents: dict[str, Any] = {"fit": None}
        if self._result is not None:
            result, with_rows = self._current(), self._settings.save_report
            given = self._rates.given if self._judge else self._rates.wanted(self.optimizer)
            contents = {
                "fit": result if with_rows else format.without_rows(result),
                "network": {k: v.numpy() for k, v in self._learner.stored(result.network).items()},
                "xi": self._xi.state() if with_rows else self._xi.outline(),
                "optimizer": optimizers.state(self.optimizer, with_rows),
                "rates": optimizers.Rates(given, optimizers.rate_of(self.optimizer)),
            }
        for name, array in format.pack(contents).items():
            store[name] = array

    def load_own_variables(self, store: Mapping[str, Any]) -> None:
        """Rebuilds the saved fit. Keras then loads a user's network."""
        contents = format.unpack(store)
        if (saved := contents["fit"]) is None:
            return
        with self.distribute_strategy.scope():
            if self._judge is None:
                result = saved.assembled(self._learner, self.network)
                initial = self._learner.matched(
                    saved.initial, contents.get("trainable_first", False)
                )
                self._result = replace(result, initial=initial)
            elif not self._fitted().same_as(saved):
                raise ValueError("During training, only checkpoints of that fit can be loaded.")
            for name, variable in self._learner.stored(self._fitted().network).items():
                variable.assign(contents["network"][name])
            if self._judge is None or contents["xi"][-1].size:
                self._xi.restore(*contents["xi"])
            if not self.trainable:
                self.trainable = False
            elif contents["optimizer"]:
                self.optimizer = optimizers.built_for(
                    self.optimizer, self.trainable_variables, False
                )
                optimizers.restore(self.optimizer, contents["optimizer"], contents["rates"])
                self._rates = contents["rates"]

    def __dir__(self) -> list[str]:
        # Keras also saves every layer and optimizer that `dir` lists, by class name and in full.
        hidden = {
            "optimizer",
            "_sgsd",
            "_default_sgsd",
            *(() if self._given else ("layers", "network")),
        }
        return [name for name in super().__dir__() if name not in hidden]

    def get_config(self) -> dict[str, Any]:
        """Returns the constructor's arguments, and what a model around this one must know early."""
        network, form = keras.saving.serialize_keras_object(self._given), self._form()
        state = {"trainable": self.trainable, "form": form and dataclasses.asdict(form)}
        return {"name": self.name, "network": network, **self._settings.config(), **state}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> ARTLModel:
        """Makes an unfitted model from `get_config`."""
        network = keras.saving.deserialize_keras_object(config["network"], custom_objects)
        arguments = {**config, "network": network}
        described, trainable = arguments.pop("form", None), arguments.pop("trainable", True)
        model = cls(**arguments)
        if form := described and Form(**described):
            model._awaited = _Awaited(form, network or model._learner.assemble(form, None)[0])
        if not trainable:
            model.trainable = False
        return model

    def get_compile_config(self) -> Any:
        """Returns the arguments of `compile`."""
        own = {"optimizer": self.optimizer, "metrics": [self._logs.trimmed, *self._logs.given]}
        return {**super().get_compile_config(), **keras.saving.serialize_keras_object(own)}

    def compile_from_config(self, config: Any) -> None:
        """Compiles from `get_compile_config`."""
        if config:
            self.compile(**keras.saving.deserialize_keras_object(config))

    def _fitted(self) -> FitResult:
        if self._result is None:
            raise RuntimeError("This model has not been fitted. Call `fit(x, y)` first.")
        return self._result

    def _current(self) -> FitResult:
        """Returns the result, with a report that fits the weights even during training."""
        return self._judge() if self._judge else self._fitted()

    def _form(self) -> Form | None:
        return (self._result or self._awaited).form

    @property
    def _sgsd(self) -> SGSD:
        """What moves ξ. Beside another optimizer, that is a default SGSD."""
        own = optimizers.inner(self.optimizer)
        return own if isinstance(own, SGSD) else self._default_sgsd

    @contextlib.contextmanager
    def _all_or_nothing(self) -> Iterator[contextlib.ExitStack]:
        """Puts the result, the weights, ξ and the optimizer back if the block raises."""
        earlier = self._result, self._judge, self._rates, self.history
        restore_optimizer = optimizers.keep(self.optimizer)

        def restore() -> None:
            self._result, self._judge, self._rates, self.history = earlier
            with self.distribute_strategy.scope():
                self.optimizer = restore_optimizer()

        with contextlib.ExitStack() as undo:
            for callback in (restore, self._xi.keep(), stacks.keep(self.variables)):
                undo.callback(callback)
            yield undo
            undo.pop_all()

    def _test_metrics(self) -> list[keras.Metric]:
        logs = self._logs
        return [logs.held_out, *(m for m in self.metrics if m not in (logs.loss, logs.variation))]

    def _evaluate(
        self, data: Iterable[list[Nest]], size: int | None, watchers: keras.callbacks.CallbackList
    ) -> dict[str, float]:
        result = self._fitted()
        size = result.encoder.chunk if size is None else check_count("batch_size", size, 1)
        self._logs.held_out.keep = result.selection.keep
        with self.distribute_strategy.scope():
            self._logs.build(len(result.output_names))
        evaluation = result.traces.get(
            "evaluate",
            lambda: Evaluation(self, self._test_metrics(), result.encoder.unpack),
            self._logs,
            settings=self.run_eagerly,
        )
        return evaluation(data, size, watchers)

    def _validator(
        self, rows: Rows, options: FitOptions, watchers: keras.callbacks.CallbackList
    ) -> Callable[[int], dict[str, float]]:
        held = [] if rows.source.stream else [rows.tensors()]

        def validate(epoch: int) -> dict[str, float]:
            due, scaled = options.validates(epoch), self._fitted().rows
            data = held or (scaled(window).tensors() for window in windows(rows.source))
            logs = self._evaluate(data, options.validation_batch_size, watchers) if due else {}
            return {f"val_{name}": value for name, value in logs.items()}

        return validate


@dataclasses.dataclass(frozen=True)
class _Awaited:
    form: Form | None
    network: keras.Layer | None


def _agreed(
    strategy: tf.distribute.Strategy, rows: Rows, search: Callable[[], Choice]
) -> tuple[Choice, Identity, Rows]:
    """Lets the chief search, and hands its choice and its order of rows to any other workers."""
    message: dict[str, Any] = {}
    if replicas.is_chief(strategy):
        message = {"choice": replicas.locally(search), "identity": Identity.of(rows.source)}
    if replicas.spans_workers(strategy):
        message = format.unpack(replicas.from_chief(strategy, message and format.pack(message)))
        if (found := message["identity"].find(rows.source)) is None:
            raise ValueError("Every worker must pass the same rows to `fit`.")
        rows = Rows.of(found[0], rows.encoder, rows.targets)
    return message["choice"], message["identity"], replace(rows, targets=message["choice"].targets)
