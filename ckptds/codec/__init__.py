"""Values as checksummed msgpack documents that come back with the same type and bits."""

from ckptds.codec.blobs import decode, encode

__all__ = ["decode", "encode"]
