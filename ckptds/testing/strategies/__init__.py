"""Hypothesis strategies: restore points, tensors, nested elements, and pipelines with a model of what they yield."""

from ckptds.common.extras import require_extra

require_extra("hypothesis", "testing", "ckptds.testing.strategies")

from ckptds.testing.strategies.growing import pipelines, runnings  # noqa: E402
from ckptds.testing.strategies.pipeline import Pipeline, Running  # noqa: E402
from ckptds.testing.strategies.values import elements, restore_points, tensors  # noqa: E402

__all__ = ["Pipeline", "Running", "elements", "pipelines", "restore_points", "runnings", "tensors"]
