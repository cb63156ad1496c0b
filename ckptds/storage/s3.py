"""Requests to S3, through s3fs's client: its own methods drop a range's ETag, and retry a listing only as a whole."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from ckptds.storage.access import Access
from ckptds.storage.clients import Client, Entry, Listing, Piece, body_of, entry_of, whole_piece, within
from ckptds.storage.retrying import status_of


class S3Client(Client):
    defaults = {"config_kwargs": {"retries": {"total_max_attempts": 1}}}

    def __init__(self, url: str, access: Access) -> None:
        super().__init__(url, access)
        self.system.retries = 1  # Retries are ours to count and log. The defaults above make this instance ours too.
        bucket, key, version = self.system.split_path(self.path)
        self._object = {"Bucket": bucket, "Key": key} | ({"VersionId": version} if version else {})

    async def _ask(self, method: str, patience: float, arguments: dict[str, Any]) -> Any:
        await self.system.set_session()
        return await within(patience, self.system._call_s3(method, self.system.req_kw, **arguments))

    def try_entry(self, patience: float) -> Entry | None:
        if not self._object["Key"]:
            return None
        try:
            reply = self.run(self._ask, "head_object", patience, self._object)
        except FileNotFoundError:
            folder = {"Bucket": self._object["Bucket"], "Prefix": self._object["Key"] + "/", "MaxKeys": 1}
            if self.run(self._ask, "list_objects_v2", patience, folder).get("Contents"):
                return None
            raise
        return entry_of(reply | {"size": reply["ContentLength"]})

    def try_piece(self, offset: int, count: int, patience: float) -> Piece:
        try:
            return self.run(self._piece, offset, count, patience)
        except OSError as error:
            if status_of(error) != 416:
                raise
        return whole_piece(self.url, self._file_entry(patience), offset, count, b"")  # It is empty, or has shrunk.

    async def _piece(self, offset: int, count: int, patience: float) -> Piece:
        reply = await self._ask(
            "get_object", patience, self._object | {"Range": f"bytes={offset}-{offset + count - 1}"}
        )
        try:
            data = await body_of(reply["Body"].read, patience, reply["ContentLength"])
        finally:
            reply["Body"].close()
        size = int(reply["ContentRange"].rpartition("/")[2]) if "ContentRange" in reply else reply["ContentLength"]
        return whole_piece(self.url, entry_of(reply | {"size": size}), offset, count, data)

    def listing(self, folder: str, prefix: str = "") -> Listing:
        if not folder:
            return {f"{name}/": Entry() for name in self.call("list", "ls", "")}
        return {name: entry for page in self._pages(folder, prefix, Delimiter="/") for name, entry in page.items()}

    def everything(self, folder: str, prefix: str = "") -> Iterator[Listing] | None:
        return self._pages(folder, prefix) if folder else None

    def _pages(self, folder: str, prefix: str, **arguments: Any) -> Iterator[Listing]:
        bucket, _, key = folder.partition("/")
        arguments |= {"Bucket": bucket, "Prefix": key + prefix}
        while True:
            page = self.patiently("list", partial(self._page, arguments), self.url_of(folder))
            found = {each["Prefix"]: Entry() for each in page.get("CommonPrefixes", ())}
            found |= {each["Key"]: entry_of(each | {"size": each["Size"]}) for each in page.get("Contents", ())}
            yield {name.removeprefix(key): entry for name, entry in found.items() if name != key}
            if not page["IsTruncated"]:
                return
            arguments["ContinuationToken"] = page["NextContinuationToken"]

    def _page(self, arguments: dict[str, Any], patience: float) -> Any:
        page = self.run(self._ask, "list_objects_v2", patience, arguments)
        if "IsTruncated" not in page:  # botocore takes an empty body for an empty listing.
            raise ConnectionError("the reply was cut short")
        return page
