"""Stochastic gradient-supergradient descent."""

import math
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_artl.maths import trimming
from keras_artl.training.xi import Xi

_BETA_1, _BETA_2, _EPSILON = 0.9, 0.99, 1e-8
_WARM_UP, _HELD_WARM_UP = 0.05, 100
SCRATCH = "sgsd_scratch"


class Absorbed(NamedTuple):
    """Which of a batch's rows are kept, r − ξ, and (gradient, ξ) if ξ is trained like a weight."""

    is_kept: tf.Tensor
    left: tf.Tensor
    gradients: tuple[tuple[tf.Tensor, keras.Variable], ...] = ()


@keras.saving.register_keras_serializable(package="keras_artl")
class SGSD(keras.optimizers.Optimizer):
    """Minimises U − V over the weights θ and the row variables ξ.

    With `adaptive=False` it is the rule of the convergence theorem:

        (θ, ξ) ← (θ, ξ) − ω_t (u − (0, v)),    ω_t = α (1 + t)^(−1/2),

    where u is a stochastic gradient of U and v a subgradient of V. With `adaptive=True`, θ takes
    Adam's steps (β₁ = 0.9, β₂ = 0.99) and ξ takes the step that lands on its minimiser.

    Args:
        learning_rate: α, as a number or a schedule. With "auto" it is 0.01, and an adaptive
            optimizer lets `ARTLModel.fit` suit it to the network, warm it up and anneal it.
        adaptive: Which of the two rules to follow.
        **kwargs: Those of `keras.optimizers.Optimizer`. Clipping and weight decay act on θ.

    Example:
        >>> weight = keras.Variable(1.0)
        >>> SGSD(0.5, adaptive=False).apply([tf.constant(1.0)], [weight])
        >>> float(weight)
        0.5
    """

    def __init__(self, learning_rate: Any = "auto", adaptive: bool = True, **kwargs: Any) -> None:
        kwargs.setdefault("name", "sgsd")
        super().__init__(learning_rate=_number(learning_rate), **kwargs)
        self.adaptive, self.automatic = adaptive, adaptive and _is_auto(learning_rate)
        # The annealing's first step, length and peak factor. No length means a constant rate,
        # and a negative one the steps of a warm-up that no decay follows.
        self._course = self.add_variable((3,), dtype="float32", name="course")
        self._correction: tf.Tensor | None = None

    @property
    def learning_rate(self) -> Any:
        """The rate of the next step. Setting a number ends the automatic schedule."""
        rate = super().learning_rate
        if not self.automatic:
            return rate
        first, steps, peak = tf.unstack(tf.convert_to_tensor(self._course))
        progress = tf.minimum((tf.cast(self.iterations, tf.float32) - first) / steps, 1)
        factor = tf.minimum(progress / _WARM_UP, tf.square(tf.cos(math.pi / 2 * progress)))
        held = tf.where(steps < 0, tf.minimum(-progress, 1), 1)
        return tf.cast(rate, tf.float32) * tf.where(steps > 0, peak * factor, held)

    @learning_rate.setter
    def learning_rate(self, rate: Any) -> None:
        keras.optimizers.Optimizer.learning_rate.fset(self, _number(rate))  # type: ignore[attr-defined]
        self.automatic = self.adaptive and _is_auto(rate)
        self._course.assign([0.0, 0.0, 0.0])

    def anneal(self, rate: float, steps: int, done: int = 0) -> None:
        """Warms up to `rate` and decays by a cosine, over `steps` of which `done` are past."""
        self.learning_rate = rate
        self.automatic, each = True, self.gradient_accumulation_steps or 1
        first, updates = int(tf.convert_to_tensor(self.iterations)) - done // each, steps // each
        # A short course after a long one peaks lower, or it would undo more than it could mend.
        peak = math.sqrt(updates / max(first + updates, updates, 1))
        self._course.assign([first - 0.5, updates, peak])

    def hold(self, rate: float) -> None:
        """Warms up to `rate` and stays there, for a fit whose length is not known yet."""
        self.anneal(rate, 0)
        self._course.assign(self._course + [0.0, -_HELD_WARM_UP, 0.0])  # noqa: RUF005

    def build(self, variables: list[keras.Variable]) -> None:
        """Creates Adam's two moments for each variable."""
        if self.built:
            return
        super().build(variables)
        self._means, self._squares, self._scratch = (
            [self.add_variable_from_reference(v, name) for v in variables if self.adaptive]
            for name in ("mean", "square", SCRATCH)
        )

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        """Takes one step on θ."""
        # Once for all variables: a small step costs its number of ops, not its arithmetic.
        self._correction = self._bias_correction()
        try:
            super().apply(grads, trainable_variables)
        finally:
            self._correction = None

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        """Moves one variable of θ."""
        dtype = tf.as_dtype(variable.dtype)
        gradient, rate = tf.convert_to_tensor(gradient, dtype), tf.cast(learning_rate, tf.float32)
        if not self.adaptive:
            self.assign_sub(variable, tf.cast(self._omega(rate), dtype) * gradient)
            return
        correction = self._bias_correction() if self._correction is None else self._correction
        # The base class offers subclasses no public way to find a variable's slots.
        index = self._get_variable_index(variable)
        # AMSGrad whose running maximum starts each step at zero is Adam. TensorFlow's own Adam op
        # always wakes its thread pool, which doubles the time of a small step.
        scratch = self._scratch[index].value
        scratch.assign(tf.zeros(variable.shape, dtype), read_value=False)
        tf.raw_ops.ResourceApplyAdamWithAmsgrad(
            var=variable.handle,
            m=self._means[index].handle,
            v=self._squares[index].handle,
            vhat=scratch.handle,
            beta1_power=tf.zeros((), dtype),
            beta2_power=tf.zeros((), dtype),
            lr=tf.cast(rate * correction, dtype),
            beta1=tf.constant(_BETA_1, dtype),
            beta2=tf.constant(_BETA_2, dtype),
            epsilon=tf.constant(_EPSILON, dtype),
            grad=gradient,
        )

    def update_xi(
        self,
        xi: Xi,
        rows: tf.Tensor | None,
        residuals: tf.Tensor,
        shares: tf.Tensor,
        given: tf.Tensor | None = None,
    ) -> Absorbed:
        """Moves the batch's ξ. If ξ is trained like a weight, gives its gradient instead.

        Args:
            xi: The row variables.
            rows: The batch's row numbers, or `None` for all rows.
            residuals: The batch's residuals, shaped as ξ is.
            shares: Each row's weight in U: 1/n, when all rows are in the batch and unweighted.
            given: Which rows to keep, if their rank is not to decide.
        """
        if self.lands(xi):
            return Absorbed(*xi.land(rows, residuals, given))
        is_kept, values = xi.read(rows, residuals)
        is_kept = is_kept if given is None else given
        gradient = shares * trimming.xi_slope(residuals, values, is_kept)
        if not xi.trainable:
            xi.write(rows, values - self._omega(self.learning_rate) * gradient)
            return Absorbed(is_kept, residuals - values)
        if rows is not None:
            gradient = tf.scatter_nd(rows[:, None], gradient, xi.values.shape)
        return Absorbed(is_kept, residuals - values, ((gradient, xi.values),))

    def lands(self, xi: Xi) -> bool:
        """Says whether each step puts ξ at its minimiser, and does not move it by a gradient."""
        return self.adaptive and not xi.trainable

    def get_config(self) -> dict[str, Any]:
        """Returns the arguments that make this optimizer again."""
        config: dict[str, Any] = {**super().get_config(), "adaptive": self.adaptive}
        return {**config, "learning_rate": "auto"} if self.automatic else config

    def _omega(self, learning_rate: Any) -> tf.Tensor:
        elapsed = tf.cast(self.iterations, tf.float32)
        return tf.cast(learning_rate, tf.float32) * tf.math.rsqrt(1 + elapsed)

    def _bias_correction(self) -> tf.Tensor:
        step = tf.cast(self.iterations, tf.float32) + 1
        return tf.sqrt(1 - _BETA_2**step) / (1 - _BETA_1**step)


def _is_auto(rate: Any) -> bool:
    return isinstance(rate, str) and rate == "auto"


def _number(rate: Any) -> Any:
    return 0.01 if _is_auto(rate) else float(rate) if isinstance(rate, int) else rate
