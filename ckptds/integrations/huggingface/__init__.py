"""`Trainer`, TRL's trainers and Accelerate, resuming at the position where they stopped."""

from ckptds.common.extras import require_extra

require_extra("transformers", "huggingface", __name__)
require_extra("accelerate", "huggingface", __name__)

from ckptds.integrations.huggingface.accelerating import prepare  # noqa: E402
from ckptds.integrations.huggingface.folders import last_checkpoint  # noqa: E402
from ckptds.integrations.huggingface.trainer import ResumeMixin, Trainer  # noqa: E402

__all__ = ["ResumeMixin", "Trainer", "last_checkpoint", "prepare"]
