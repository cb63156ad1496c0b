"""A recipe for each source and reader."""

import importlib.util
import json
import struct
from collections.abc import Callable
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from ckptds.testing.strategies.plan import Form, Maker, Plan


def _listed(code: str, values: list[Any], form: Form = "int", indexable: bool = False) -> Plan:
    return Plan(code, lambda _: values, form, indexable=indexable)


def _numbers(maker: Maker, most: int = 16) -> list[int]:
    start = maker.int(0, 50)
    return list(range(start, start + most - maker.int(0, most)))


def _range(maker: Maker) -> Plan:
    start, step, length = maker.int(0, 20), maker.one_of(1, 3, -1), maker.one_of(13, 30 - maker.int(0, 30))
    values = range(start, start + step * length, step)
    if maker.flag():
        code = f"Dataset.range({start}, {values.stop}, {step}, output_type=np.int64)"
        return _listed(code, [np.int64(x) for x in values], indexable=True)
    return _listed(f"Dataset.range({start}, {values.stop}, {step})", list(values), indexable=True)


def _counter(maker: Maker) -> Plan:
    start, step = maker.int(0, 20), maker.int(1, 3)
    return Plan(f"Dataset.counter({start}, {step})", lambda _: count(start, step), endless=True, indexable=True)


def _from_tensors(maker: Maker) -> Plan:
    x = maker.int(0, 9)
    return _listed(f"Dataset.from_tensors([{x}, 1, 2])", [np.array([x, 1, 2])], "batch", indexable=True)


def _from_tensor_slices(maker: Maker) -> Plan:
    n = len(_numbers(maker))
    flat, matrix = f"np.arange({n})", f"np.arange({2 * n}).reshape({n}, 2)"
    pairs = [(np.int64(i), np.array([2 * i, 2 * i + 1])) for i in range(n)]
    options: list[tuple[str, list[Any], Form]] = [
        (flat, [x for x, _ in pairs], "int"),
        (f"({flat}, {matrix})", pairs, "fixed"),
        (f'{{"x": {flat}, "y": {matrix}}}', [{"x": x, "y": y} for x, y in pairs], "fixed"),
    ]
    code, values, form = maker.one_of(*options)
    return _listed(f"Dataset.from_tensor_slices({code})", values, form, indexable=True)


def _from_sequence(maker: Maker) -> Plan:
    values: list[Any] = _numbers(maker)
    if is_mixed := maker.flag():
        values = [[None, str(x), [x, 1], x, (x, -1), {"a": [x]}][x % 6] for x in values]
    return _listed(f"Dataset.from_sequence({values})", values, "other" if is_mixed else "int", indexable=True)


def _from_generator(maker: Maker) -> Plan:
    n = len(_numbers(maker))
    return _listed(f"Dataset.from_generator(lambda: (x * x for x in range({n})))", [x * x for x in range(n)])


def _from_stateful(maker: Maker) -> Plan:
    n = len(_numbers(maker))
    foreign = maker.one_of(f"Dataset.range({n}).iterator()", f"ckptds.Loader(Dataset.range({n}))")
    return _listed(f"Dataset.from_stateful(lambda: {foreign})", list(range(n)))


def _load(maker: Maker) -> Plan:
    values, path = _numbers(maker), maker.file(".ckptds")
    maker.setup.append(f"Dataset.from_sequence({values}).save({path})")
    return _listed(f"Dataset.load({path})", values, indexable=True)


def _list_files(maker: Maker) -> Plan:
    folder, names = maker.file("-files"), [f"{x}.txt" for x in _numbers(maker, 6) or [0]]
    maker.setup += [f"({folder}).mkdir()", f"for name in {names}: ({folder} / name).touch()"]
    code = f'Dataset.list_files({folder} / "*.txt").map(lambda path: Path(path).name)'
    return _listed(code, sorted(names), "other", indexable=True)


def _read(maker: Maker, reader: str, suffix: str, write: Callable[[str, list[int]], str], more: str = "") -> Plan:
    """A reader over one to three files of numbers. `write` gives the code that makes one."""
    files = [(maker.file(suffix), _numbers(maker, 8)) for _ in range(maker.int(1, 3))]
    maker.setup += [write(path, values) for path, values in files]
    has_index = reader not in ("read_json", "read_tokens") and maker.flag()
    if has_index:
        more += f", index={True if reader == 'read_parquet' else maker.file('.index')}"
    code = f"ckptds.{reader}([{', '.join(path for path, _ in files)}]{more})"
    return _listed(code, [x for _, values in files for x in values], indexable=has_index and ".gz" not in suffix)


def _of_bytes(maker: Maker, reader: str, suffix: str, encode: Callable[[list[int]], bytes], more: str = "") -> Plan:
    if maker.int(0, 3) == 3:
        line, suffix = "({}).write_bytes(gzip.compress({!r}, mtime=0))", f"{suffix}.gz"
    else:
        line = "({}).write_bytes({!r})"
    return _read(maker, reader, suffix, lambda path, values: line.format(path, encode(values)), more)


def _as(plan: Plan, element: Callable[[int], Any], form: Form) -> Plan:
    return replace(plan, model=lambda env: [element(x) for x in plan.model(env)], form=form)


def _read_lines(maker: Maker) -> Plan:
    end = maker.one_of("\n", "\r\n")
    return _as(_of_bytes(maker, "read_lines", ".txt", lambda xs: end.join(map(str, xs)).encode()), str, "other")


def _read_jsonl(maker: Maker) -> Plan:
    skips = maker.int(0, 2) == 2

    def encode(xs: list[int]) -> bytes:
        lines = (f"{json.dumps({'x': x})}\n" + "oops\n" * (skips and x % 3 == 0) for x in xs)
        return ("".join(lines) + '{"x": ' * skips).encode()

    plan = _of_bytes(maker, "read_jsonl", ".jsonl", encode, ', on_error="skip"' * skips)
    return _as(plan, lambda x: {"x": x}, "fixed")


def _read_json(maker: Maker) -> Plan:
    indent = maker.one_of(None, 1)
    return _of_bytes(maker, "read_json", ".json", lambda xs: json.dumps(xs, indent=indent).encode())


def _read_records(maker: Maker) -> Plan:
    parse = ", lambda file, offset: ((x, offset + n) for n, x in enumerate(file.read(), 1))"
    return _of_bytes(maker, "read_records", ".bytes", bytes, parse)


def _read_csv(maker: Maker) -> Plan:
    def encode(xs: list[int]) -> bytes:
        return "".join(["x,text\n", *(f'{x},"a\nb"\n' for x in xs)]).encode()

    plan = _of_bytes(maker, "read_csv", ".csv", encode, ', types={"x": int}')
    return _as(plan, lambda x: {"x": x, "text": "a\nb"}, "other")


def _read_tfrecord(maker: Maker) -> Plan:
    import google_crc32c

    def checked(data: bytes) -> bytes:
        crc = google_crc32c.value(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    def encode(xs: list[int]) -> bytes:
        return b"".join(checked(struct.pack("<Q", 1)) + checked(bytes([x])) for x in xs)

    return _as(_of_bytes(maker, "read_tfrecord", ".tfrecord", encode), lambda x: bytes([x]), "other")


def _read_tar(maker: Maker) -> Plan:
    def write(path: str, xs: list[int]) -> str:
        add = 'tar.addfile(tarfile.TarInfo(f"{x}.a")), tar.addfile(tarfile.TarInfo(f"{x}.b"))'
        return f'with tarfile.open({path}, "w") as tar:\n    for x in {xs}: {add}'

    return _as(_read(maker, "read_tar", ".tar", write), lambda x: {"__key__": str(x), "a": b"", "b": b""}, "other")


def _read_parquet(maker: Maker) -> Plan:
    line = 'pyarrow.parquet.write_table(pyarrow.table({{"x": np.array({1}, np.int64)}}), {0}, row_group_size=3)'
    return _as(_read(maker, "read_parquet", ".parquet", line.format), lambda x: {"x": x}, "fixed")


def _read_documents(maker: Maker) -> Plan:
    """Megatron's files, with a sequence for each document."""

    def write(path: str, xs: list[int]) -> str:
        lengths, n = [x % 3 for x in xs], len(xs)
        offsets = [8 * sum(lengths[:i]) for i in range(n)]
        index = struct.pack(f"<9sQBQQ{n}i{2 * n + 1}q", b"MMIDIDX", 1, 5, n, n + 1, *lengths, *offsets, *range(n + 1))
        tokens = f"np.repeat(np.array({xs}, np.int64), np.array({lengths}, np.int64))"
        return f'{tokens}.tofile({path}); ({path}).with_suffix(".idx").write_bytes({index!r})'

    plan = _read(maker, "read_tokens", ".bin", write, ", None")
    return replace(_as(plan, lambda x: np.full(x % 3, x, np.int64), "other"), indexable=True)


def _read_tokens(maker: Maker) -> Plan:
    if maker.int(0, 2) == 2:
        return _read_documents(maker)
    line = "np.save({}, np.append(np.repeat(np.array({}, np.int64), 2), 0))"
    plan = _read(maker, "read_tokens", ".npy", line.format, ", 2")
    return replace(_as(plan, lambda x: np.array([x, x]), "batch"), indexable=True)


IN_MEMORY: dict[str, Callable[[Maker], Plan]] = {
    "range": _range,
    "counter": _counter,
    "from_tensors": _from_tensors,
    "from_tensor_slices": _from_tensor_slices,
    "from_sequence": _from_sequence,
    "from_generator": _from_generator,
    "from_stateful": _from_stateful,
}
FROM_FILES: dict[str, Callable[[Maker], Plan]] = {
    "load": _load,
    "list_files": _list_files,
    "read_lines": _read_lines,
    "read_jsonl": _read_jsonl,
    "read_json": _read_json,
    "read_records": _read_records,
    "read_csv": _read_csv,
    "read_tar": _read_tar,
    "read_tokens": _read_tokens,
    **({"read_tfrecord": _read_tfrecord} if importlib.util.find_spec("google_crc32c") else {}),
    **({"read_parquet": _read_parquet} if importlib.util.find_spec("pyarrow") else {}),
}
"""Two of these are there only with the `files` extra."""
SOURCES = IN_MEMORY | FROM_FILES
