"""Choosing the client for a URL."""

from ckptds.storage.access import Access
from ckptds.storage.chained import ChainedClient
from ckptds.storage.clients import Client
from ckptds.storage.s3 import S3Client
from ckptds.storage.urls import WEB, links
from ckptds.storage.web import WebClient


def client_for(url: str, access: Access) -> Client:
    if url.startswith(WEB):
        return WebClient(url, access)
    if len(links(url)) > 1 or "fo" in access.storage_options:
        return ChainedClient(url, access)
    return S3Client(url, access) if url.startswith(("s3://", "s3a://")) else Client(url, access)
