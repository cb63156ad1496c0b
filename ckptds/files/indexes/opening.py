"""From a reader's arguments to its stage, with the index built first if there is none."""

from contextlib import suppress
from typing import Any

from ckptds.common.messages import log
from ckptds.common.sharing import apart, shared
from ckptds.files.indexes.building import complete, lacks_check, rebuild
from ckptds.files.indexes.catalog import Catalog
from ckptds.files.indexes.locking import only_builder
from ckptds.files.indexes.pinning import access_of, pinned_files
from ckptds.files.indexes.scanning import settings_of
from ckptds.files.indexes.stages import IndexedReader, check_fit, index_path, load_catalog
from ckptds.files.sequential import Reader
from ckptds.kernel.stage import Stage
from ckptds.storage.access import Access
from ckptds.storage.paths import Wanted, patterns_of
from ckptds.storage.urls import shown


def reader_stage(kind: type[Reader], wanted: Wanted, index: Any, *positional: Any, **named: Any) -> Stage:
    """`kind(wanted, *positional, **named)`, with an index if `index` is not None."""
    if index is None:
        return kind(wanted, *positional, **named)
    try:
        if isinstance(index, bool):
            raise TypeError(f"index must be the path of a file to keep offsets in, such as 'data.index', not {index}")
        path, options = index_path("index", index), dict(wanted.options)
        access, patterns = access_of(options), patterns_of("paths", wanted.paths)
    except (TypeError, ValueError) as error:
        if type(error) not in (TypeError, ValueError):
            raise
        raise type(error)(f"{kind.op}: {error}") from None

    def reader_for(catalog: Catalog | None) -> Reader:
        if catalog and (files := pinned_files(catalog, patterns, options)):
            reader = kind(files, *positional, **named)
        else:
            reader = kind(wanted._replace(paths=patterns), *positional, **named)
        if catalog is None:
            return reader
        check_fit(catalog, reader, path)
        others = [each for each in reader.paths if each != path]  # A glob may match the index itself.
        return reader.replace(paths=reader.paths.over(others)) if 0 < len(others) < len(reader.paths) else reader

    catalog = shared(("catalog", path, access.key), lambda: _find(path, access))
    reader = None if catalog is None else reader_for(catalog)
    if catalog is None or reader is None or _lacks_checks(catalog, reader):
        with only_builder(path, access):
            catalog = _find(path, access)  # Another rank may have done the work meanwhile.
            reader = reader_for(catalog)
            if catalog is None:
                log.info("building the index %s", shown(path))
                apart(rebuild, reader, path, reader.on_error == "skip")
            elif _lacks_checks(catalog, reader):
                apart(complete, reader, path, reader.on_error == "skip")
            catalog = load_catalog(path, access)
        reader = reader_for(catalog)
    return _stage(reader, path, catalog)


def _find(index: str, access: Access) -> Catalog | None:
    with suppress(FileNotFoundError, NotADirectoryError):
        return load_catalog(index, access)
    return None


def _lacks_checks(catalog: Catalog, reader: Reader) -> bool:
    check, settings = reader.on_error == "skip", settings_of(reader)
    if not any(lacks_check(shard, check, settings) for shard in catalog.shards):
        return False
    numbers = catalog.numbers_of(reader.paths)
    return any(lacks_check(catalog.shards[number], check, settings) for number in numbers if number is not None)


def _stage(reader: Reader, index: str, catalog: Catalog) -> IndexedReader:
    stage = IndexedReader.of(reader, index=index)
    assert isinstance(stage, IndexedReader)
    vars(stage)["catalog"] = catalog
    stage.examine()
    stage.log_skipped()
    return stage
