"""One value as one msgpack value, with no envelope: the way in for the rest of the package."""

from ckptds.codec.packing import pack_pieces, pack_value
from ckptds.codec.unpacking import check_claimed_lengths, unpack_value

__all__ = ["check_claimed_lengths", "pack_pieces", "pack_value", "unpack_value"]
