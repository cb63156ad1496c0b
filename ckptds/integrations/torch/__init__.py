"""Loaders for PyTorch programs."""

from ckptds.common.extras import require_extra

require_extra("torch", "torch", "ckptds.integrations.torch")

from ckptds.integrations.torch.dataloader.loader import DataLoader  # noqa: E402
from ckptds.integrations.torch.loader import TorchLoader  # noqa: E402

__all__ = ["DataLoader", "TorchLoader"]
