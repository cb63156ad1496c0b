"""Reading a user's torch tensor without changing it."""

import sys
from typing import Any


def numpy_view(tensor: Any) -> Any:
    """`tensor.numpy()`. That would fix the size of the user's storage for good, so it is called on a stand-in."""
    torch = sys.modules["torch"]
    return torch.from_dlpack(torch.to_dlpack(tensor.resolve_conj().resolve_neg())).numpy()
