"""A torch tensor in a form that the codec takes, and back."""

import sys
from typing import Any, NamedTuple

import numpy as np

from ckptds.codec.streaming import LazyBytes
from ckptds.common.extras import require_extra
from ckptds.common.tensors import numpy_view
from ckptds.errors import CorruptBlobError


class TorchTensor(NamedTuple):
    """The name and the fields are part of the format. `data` is the bytes in C order, as a flat uint8 array."""

    dtype: str
    device: str
    shape: tuple[int, ...]
    data: Any


def is_frozen_tensor(value: Any) -> bool:
    return type(value).__name__ == TorchTensor.__name__ and getattr(value, "_fields", None) == TorchTensor._fields


def frozen_tensor(tensor: Any, *, lazy: bool = False) -> TorchTensor:
    """A copy of the tensor or, if `lazy`, a way for a `Stream` to read it a part at a time."""
    tensor = tensor.detach()
    shape = tuple(tensor.shape)
    data: Any
    if lazy:
        data = LazyBytes(shape, tensor.element_size(), lambda index: _bytes_of(tensor[index]))
    else:
        data = _bytes_of(tensor).copy()
    return TorchTensor(str(tensor.dtype).removeprefix("torch."), tensor.device.type, shape, data)


def _bytes_of(tensor: Any) -> Any:
    if not tensor.numel():
        return np.empty(0, np.uint8)
    flat = tensor.cpu().resolve_conj().resolve_neg().contiguous().as_strided([tensor.numel()], [1])
    return numpy_view(flat.view(sys.modules["torch"].uint8))


def thawed_tensor(frozen: Any, *, on_host: bool = False) -> Any:
    """A new tensor. It stays on the CPU if its kind of device is absent."""
    torch = require_extra("torch", "torch", "restoring a torch tensor")
    try:
        dtype = vars(torch)[frozen.dtype]
        if not isinstance(dtype, torch.dtype):
            raise TypeError
        data = torch.from_numpy(frozen.data)
        tensor = (data.view(dtype) if len(data) else torch.empty(0, dtype=dtype)).reshape(frozen.shape)
        device = torch.device(frozen.device).type
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError):
        raise CorruptBlobError("cannot restore: a torch tensor is malformed, or needs a newer torch.") from None
    available = getattr(getattr(torch, device, None), "is_available", lambda: False)
    # A copy even on the CPU: numpy's memory is less aligned than torch's, which can change a product's last bits.
    return tensor.to("cpu" if on_host or not available() else device, copy=True)
