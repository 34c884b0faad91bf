"""Diagnostic figures. Each function draws on `ax`, or on a new figure, and returns the axes.

They need Matplotlib, which the `plots` extra installs.
"""

from keras_artl.plots.course import history, strength_curve
from keras_artl.plots.rows import effects, fit, residuals

__all__ = ["effects", "fit", "history", "residuals", "strength_curve"]
