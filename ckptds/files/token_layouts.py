"""Where the tokens of a file start, and of what type and how many they are: what headers and indexes say."""

import io
import re
import struct
from typing import Any, NamedTuple

import numpy as np

from ckptds.errors import DataError
from ckptds.files.megatron import MAGIC as INDEX_MAGIC
from ckptds.files.megatron import MegatronIndex
from ckptds.files.parsing import Misfit
from ckptds.storage.compression import compression_of
from ckptds.storage.paths import base_name
from ckptds.storage.stored import Stored

_LLMC_HEADER_SIZE = 1024
_LLMC_DTYPES: dict[bytes, np.dtype[Any]] = {
    struct.pack("<i", 20240520): np.dtype("<u2"),
    struct.pack("<i", 20240801): np.dtype("<u4"),
}
"""By the header's first int32: GPT-2's and Llama 3's. The second is a version, and the third the number of tokens."""

_RESAVE = "Save its tokens with np.save."
_OTHER_FILES = {
    rb"PK\x03\x04|\x80\x02\x8a\x0a": f"a zip archive, or a file of torch.save. {_RESAVE}",
    rb"[\s\S]{3}\0{5}\{\"": f"a safetensors file. {_RESAVE}",
    rb"\x80[\x04\x05]\x95[\s\S]{4}\0{4}|\x80[\x02\x03]cnumpy": f"a pickle. {_RESAVE}",
    rb"\x89HDF\r\n": "an HDF5 file. Read its array with Dataset.from_tensor_slices.",
    rb"PAR1": "a Parquet file. Read it with read_parquet.",
    re.escape(INDEX_MAGIC): "a Megatron index. Give the .bin file beside it.",
    re.escape(struct.pack("<i", 20240522)): "one of llm.c's files of questions, which holds no run of tokens.",
}


class TokenLayout(NamedTuple):
    start: int
    dtype: np.dtype[Any]
    tokens: int
    """How many the file has."""
    fault: DataError | None = None
    """The file is not as long as it should be. The tokens that are there can still be read."""


def token_error(stored: Stored, problem: str, kind: type[DataError] = DataError) -> DataError:
    return kind(f"read_tokens: {stored.where}: {problem}")


def has_header(stored: Stored) -> bool:
    return stored.head.startswith((np.lib.format.MAGIC_PREFIX, *_LLMC_DTYPES))


def llmc_header_size(head: bytes) -> int:
    return _LLMC_HEADER_SIZE if head[:4] in _LLMC_DTYPES else 0


def bare_layout(stored: Stored, wanted: str, offset: int) -> TokenLayout:
    dtype = np.dtype(wanted)
    if offset > stored.size:
        raise token_error(stored, f"it has only {stored.size} bytes, but offset={offset}. It is truncated.")
    count, rest = divmod(stored.size - offset, dtype.itemsize)
    problem = f"{stored.size - offset} bytes are no whole number of {dtype}. It is truncated, or of another dtype."
    return TokenLayout(offset, dtype, count, token_error(stored, problem) if rest else None)


def find_layout(stored: Stored, wanted: str | None, index: MegatronIndex | None) -> TokenLayout:
    if index:
        dtype = _agreed(stored, index.dtype, wanted, "its .idx file says that it holds")
        return _counted(stored, 0, dtype, index.tokens or stored.size // dtype.itemsize, "its .idx file")
    if stored.head[:4] in _LLMC_DTYPES:
        return _llmc_layout(stored, wanted)
    if has_header(stored) or (not wanted and base_name(stored.path).lower().endswith(".npy")):
        return _npy_layout(stored, wanted)
    _refuse_other_files(stored)
    if not wanted:
        raise token_error(stored, "it does not say what type its tokens have. Pass dtype, such as 'uint16'.", Misfit)
    return bare_layout(stored, wanted, 0)


def _refuse_other_files(stored: Stored) -> None:
    found = [what for magic, what in _OTHER_FILES.items() if re.match(magic, stored.head)]
    if compression := compression_of(stored):
        found.append(f"compressed with {compression.name}, which rules out random access. Unpack it.")
    if found:
        raise token_error(stored, f"it is {found[0]} If it does hold bare tokens, pass offset=0.", Misfit)


def _agreed(stored: Stored, dtype: np.dtype[Any], wanted: str | None, says: str) -> np.dtype[Any]:
    """No vocabulary is large enough for the sign of a 32-bit token to matter."""
    if not wanted:
        return dtype
    asked = np.dtype(wanted)
    if asked == dtype or (asked.itemsize == dtype.itemsize >= 4 and asked.str.startswith(("<i", "<u"))):
        return asked
    raise _other_dtype(stored, f"{says} {dtype.name}, not {wanted}.")


def _other_dtype(stored: Stored, problem: str) -> DataError:
    return token_error(stored, f"{problem} Leave dtype out, and convert the rows in a map.", Misfit)


def _counted(stored: Stored, start: int, dtype: np.dtype[Any], count: int, source: str) -> TokenLayout:
    if (expected := start + count * dtype.itemsize) == stored.size:
        return TokenLayout(start, dtype, count)
    cause = "is truncated" if stored.size < expected else "has other data after the array"
    fault = token_error(stored, f"{source} calls for {expected} bytes, but it has {stored.size}. It {cause}.")
    return TokenLayout(start, dtype, max(0, min(count, (stored.size - start) // dtype.itemsize)), fault)


def _llmc_layout(stored: Stored, wanted: str | None) -> TokenLayout:
    if stored.size < _LLMC_HEADER_SIZE:
        raise token_error(stored, "it is truncated, inside the header that llm.c writes.")
    dtype, count = _LLMC_DTYPES[stored.head[:4]], struct.unpack_from("<I", stored.head, 8)[0]
    if count and stored.size == _LLMC_HEADER_SIZE + 4 * count:  # Programs with large vocabularies reuse GPT-2's mark.
        dtype = np.dtype("<u4")
    return _counted(stored, _LLMC_HEADER_SIZE, _agreed(stored, dtype, wanted, "it holds"), count, "its llm.c header")


def _npy_layout(stored: Stored, wanted: str | None) -> TokenLayout:
    npy: Any = np.lib.format
    head = io.BytesIO(stored.head)
    try:
        read = npy.read_array_header_1_0 if npy.read_magic(head) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read(head)
    except Exception as error:  # numpy reads the header as Python source, which can fail in many ways.
        hint = "" if has_header(stored) else " If it holds bare tokens, pass dtype."
        raise token_error(stored, f"it has no valid .npy header ({error}).{hint}") from None
    if len(shape) != 1 or dtype.kind not in "iuf":
        problem = f"it holds {dtype} of shape {shape}, not a flat array of numbers. Save it with ravel()."
        raise token_error(stored, problem, Misfit)
    if wanted and np.dtype(wanted).name != dtype.name:
        raise _other_dtype(stored, f"it holds {dtype.name}, not {wanted}.")
    return _counted(stored, head.tell(), dtype, shape[0], "its header")
