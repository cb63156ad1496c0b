"""Writes the formats from their description in docs/format.md, so that bad content gets a valid checksum."""

import itertools
import struct

import msgpack
import xxhash


def forge(kind, body, version=1):
    content = b"\x84" + b"".join(map(msgpack.packb, ["ckptds", kind, "version", version, "body"])) + body
    return content + msgpack.packb("checksum") + msgpack.packb(xxhash.xxh3_64_digest(content))


def forge_records(bodies, version=2, edit=lambda numbers: numbers):
    """Return a record file whose header is `bodies[0]`. `edit` may change [count, index start, *offsets]."""
    mark = forge("records", b"\xc0", version)
    frames = [body + xxhash.xxh3_64_digest(body, number) for number, body in enumerate(bodies)]
    offsets = list(itertools.accumulate(map(len, frames), initial=len(mark)))
    count, index_start, *offsets = edit([len(bodies) - 1, offsets[-1], *offsets])
    footer = struct.pack("<QQ", count, index_start) + xxhash.xxh3_128_digest(b"".join(frame[-8:] for frame in frames))
    return mark + b"".join(frames) + struct.pack(f"<{len(offsets)}Q", *offsets) + footer + xxhash.xxh3_64_digest(footer)


def tag(code):
    return msgpack.ExtType(code, b"")
