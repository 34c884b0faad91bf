"""Stochastic gradient-supergradient descent."""

import math
from typing import Any

import keras
import tensorflow as tf

from keras_artl.maths import trimming
from keras_artl.training.xi import Xi

_BETA_1, _BETA_2, _EPSILON = 0.9, 0.99, 1e-8
_WARM_UP = 0.05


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
        automatic = isinstance(learning_rate, str) and learning_rate == "auto"
        rate = 0.01 if automatic else learning_rate
        kwargs.setdefault("name", "sgsd")
        super().__init__(learning_rate=float(rate) if isinstance(rate, int) else rate, **kwargs)
        self.adaptive, self.automatic = adaptive, automatic and adaptive
        # The annealing's first step, length and peak factor. No length means a constant rate.
        self._course = self.add_variable((3,), dtype="float32", name="course")

    def build(self, variables: list[keras.Variable]) -> None:
        """Creates Adam's two moments for each variable."""
        if self.built:
            return
        super().build(variables)
        followed = variables if self.adaptive else []
        self._means = [self.add_variable_from_reference(v, "mean") for v in followed]
        self._squares = [self.add_variable_from_reference(v, "square") for v in followed]
        self._scratch = [self.add_variable_from_reference(v, "scratch") for v in followed]

    def anneal(self, steps: int, done: int = 0) -> None:
        """Scales the rate by a warm-up and cosine decay over `steps`, of which `done` are past."""
        first = int(tf.convert_to_tensor(self.iterations)) - done
        # A short course after a long one peaks lower, or it would undo more than it could mend.
        self._course.assign([first + 0.5, steps, math.sqrt(steps / max(first + steps, steps, 1))])

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        """Takes one step on θ."""
        if self.adaptive:
            # Once for all variables: a small step costs its number of ops, not its arithmetic.
            self._step_size = self._adam_step_size()
        super().apply(grads, trainable_variables)

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        """Moves one variable of θ."""
        dtype = tf.as_dtype(variable.dtype)
        gradient = tf.convert_to_tensor(gradient, dtype)
        if not self.adaptive:
            self.assign_sub(variable, tf.cast(self._omega(learning_rate), dtype) * gradient)
            return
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
            lr=tf.cast(self._step_size, dtype),
            beta1=tf.constant(_BETA_1, dtype),
            beta2=tf.constant(_BETA_2, dtype),
            epsilon=tf.constant(_EPSILON, dtype),
            grad=gradient,
        )

    def update_xi(
        self, xi: Xi, rows: tf.Tensor | None, residuals: tf.Tensor, shares: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Moves the batch's ξ. Returns which rows are kept, and the r − ξ that θ's gradient uses.

        Args:
            xi: The row variables.
            rows: The batch's row numbers, or `None` for all rows.
            residuals: The batch's residuals.
            shares: Each row's weight in U: 1/n, when all rows are in the batch and unweighted.
        """
        if self.adaptive:
            return xi.land(rows, residuals)
        is_kept, values = xi.read(rows, residuals)
        gradient = shares * trimming.xi_slope(residuals, values, is_kept)
        xi.write(rows, values - self._omega(self.learning_rate) * gradient)
        return is_kept, residuals - values

    def get_config(self) -> dict[str, Any]:
        """Returns the arguments that make this optimizer again."""
        config: dict[str, Any] = {**super().get_config(), "adaptive": self.adaptive}
        return {**config, "learning_rate": "auto"} if self.automatic else config

    def _omega(self, learning_rate: Any) -> tf.Tensor:
        elapsed = tf.cast(self.iterations, tf.float32)
        return tf.cast(learning_rate, tf.float32) * tf.math.rsqrt(1 + elapsed)

    def _adam_step_size(self) -> tf.Tensor:
        step = tf.cast(self.iterations, tf.float32) + 1
        first, steps, peak = tf.unstack(tf.convert_to_tensor(self._course))
        progress = tf.minimum((step - first) / steps, 1)
        factor = tf.minimum(progress / _WARM_UP, tf.square(tf.cos(math.pi / 2 * progress)))
        rate = tf.cast(self.learning_rate, tf.float32) * tf.where(steps > 0, peak * factor, 1)
        return rate * tf.sqrt(1 - _BETA_2**step) / (1 - _BETA_1**step)
