"""What workers exchange, and when. No algorithm knows a framework.

docs/adding-an-algorithm.md shows how to write one.
"""

from .base import Algorithm, Parameter, Tensor
from .gradient_averaging import GradientAveraging, Scaling
from .local import LocalSteps, Recipe
from .update_rule import MomentumUnavailable, UpdateRule
from .updates import UpdateAveraging

__all__ = [
    "Algorithm",
    "GradientAveraging",
    "LocalSteps",
    "MomentumUnavailable",
    "Parameter",
    "Recipe",
    "Scaling",
    "Tensor",
    "UpdateAveraging",
    "UpdateRule",
]
