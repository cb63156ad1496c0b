"""Input pipelines that resume exactly."""

from ckptds.errors import CheckpointWarning

__all__ = ["CheckpointWarning"]
