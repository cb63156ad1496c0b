"""A value in its envelope."""

from typing import Any

from ckptds.codec.envelope import BytesLike, seal_pieces, unseal
from ckptds.codec.values import pack_pieces, unpack_value


def encode(value: object) -> bytes:
    """Return `value` as a blob from which `decode` gives it back with the same type and bits.

    Plain Python values, numpy scalars and numpy arrays are taken, nested in any way.

    >>> decode(encode({(0, 1): [2**100, -0.0], "seen": {b"a"}}))
    {(0, 1): [1267650600228229401496703205376, -0.0], 'seen': {b'a'}}

    Raises:
        NotSerializableError: Part of the value would not come back the same. The message gives its path.
    """
    return seal_pieces("value", pack_pieces(value))


def decode(blob: BytesLike) -> Any:
    """Return the value in a `blob` from `encode` or `serialize_tensor`. Arrays are writable copies.

    Raises:
        CorruptBlobError: The blob is damaged, of another kind, or from a newer format.

    >>> decode(encode({"step": 7}))
    {'step': 7}
    """
    return unpack_value(unseal(blob, "value", "tensor"))
