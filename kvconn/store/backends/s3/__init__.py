"""The `s3://` backend, for Amazon S3 and the servers that are compatible with it.

Each entry is one object. S3 takes a request for each, so a call for many keys sends its requests
side by side, and a lookup asks for only some of a prompt's keys, as store/sampling.py describes.

    client.py   botocore's client, its settings, and the repeating of requests that failed
    bodies.py   moving an object's bytes from and to a buffer
    errors.py   what each failure means, and how to fix it
"""

import contextvars
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import as_completed
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from botocore.exceptions import BotoCoreError, ClientError

from kvconn.config.urls import Location
from kvconn.executor import Executor
from kvconn.store.backends.base import NAME_PREFIX, DirectAccess, key_of, name_of
from kvconn.store.backends.progress import measure_progress_by
from kvconn.store.backends.s3.bodies import Upload, download
from kvconn.store.backends.s3.client import BotoClient, S3Client
from kvconn.store.backends.s3.errors import is_absent
from kvconn.store.header import HEADER_BYTES, expiry_of, has_expired

PARALLEL_REQUESTS = 64

T = TypeVar("T")


class S3Store:
    """A bucket's client, and the threads `kvconn-s3` that send small requests side by side.

    Any thread may use it. Access times are ignored, because S3 evicts nothing. Every request is
    safe to repeat.
    """

    batched = False
    direct: DirectAccess | None = None

    def __init__(self, location: Location, timeout: float) -> None:
        self._bucket = location.bucket
        self._folder = f"{location.prefix}/" if location.prefix else ""
        self._client = S3Client(location, timeout)
        self._executor = Executor("kvconn-s3", PARALLEL_REQUESTS)
        self._answered_requests = 0  # Only its changes matter, so it needs no lock.

    def find(self, keys: Sequence[bytes], access_times: Sequence[int]) -> list[bool]:
        return self._for_each(self._find_one, keys)

    def get(self, keys: Sequence[bytes], buffers: Sequence[memoryview]) -> list[int | None]:
        # Only the calling thread touches the buffers, so nothing does once the call has ended.
        return [
            self._client.run(partial(self._read, key, buffer))
            for key, buffer in zip(keys, buffers, strict=True)
        ]

    def put(
        self, keys: Sequence[bytes], values: Sequence[memoryview], access_times: Sequence[int]
    ) -> None:
        for key, value in zip(keys, values, strict=True):
            self._client.run(partial(self._write, key, value))

    def delete(self, keys: Sequence[bytes]) -> None:
        # Compatible servers disagree on the request that deletes many objects, or lack it.
        self._for_each(self._delete_one, keys)

    def entries(self) -> Iterator[tuple[bytes, int]]:
        position: dict[str, str] = {}
        while True:
            page = self._client.run(partial(self._list, position))
            for item in page.get("Contents", ()):
                if key := key_of(item["Key"].removeprefix(self._folder)):
                    yield key, item["Size"]
            if not page.get("IsTruncated"):
                return
            position = {"ContinuationToken": page["NextContinuationToken"]}

    def release_storage(self) -> None:
        """Do nothing, because the bucket keeps only the entries."""

    def pin(self, memory: memoryview) -> None:
        """Do nothing, because a socket can be read into any memory."""

    def close(self) -> None:
        self._executor.close()
        self._client.close()

    def _for_each(
        self, request: Callable[[bytes, BotoClient], T], keys: Sequence[bytes]
    ) -> list[T]:
        """Make a request for each key, side by side. The first failure ends the call."""
        if len(keys) == 1:
            return [self._client.run(partial(request, keys[0]))]
        # All calls share the threads. One that is queued moves as long as those ahead of it do.
        measure_progress_by(lambda: self._answered_requests)
        futures = []
        for key in keys:
            context = contextvars.copy_context()  # It takes the notes of progress to the caller.
            work = partial(request, key)
            futures.append(self._executor.submit(context.run, self._run_and_count, work))
        try:
            for future in as_completed(futures):
                future.result()
        finally:
            for future in futures:
                future.cancel()
        return [future.result() for future in futures]

    def _run_and_count(self, request: Callable[[BotoClient], T]) -> T:
        result = self._client.run(request)
        self._answered_requests += 1
        return result

    def _object(self, key: bytes) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._folder + name_of(key)}

    def _find_one(self, key: bytes, s3: BotoClient) -> bool:
        """Read an entry's header, and remove the entry if that says it has expired.

        A HEAD would cost the same, but shows no expiry time, and its refusals give no reason.
        """
        reply = self._get_object(key, s3, Range=f"bytes=0-{HEADER_BYTES - 1}")
        if reply is None:
            return False
        header = memoryview(bytearray(HEADER_BYTES))
        download(reply["Body"], header)
        if not has_expired(expiry_of(header)):
            return True
        # The condition spares an entry that has just been saved anew. A lookup must also work for
        # an engine that may not delete.
        with suppress(BotoCoreError, ClientError):
            s3.delete_object(**self._object(key), IfMatch=reply.get("ETag", "*"))
        return False

    def _read(self, key: bytes, buffer: memoryview, s3: BotoClient) -> int | None:
        reply = self._get_object(key, s3)
        return None if reply is None else download(reply["Body"], buffer)

    def _get_object(self, key: bytes, s3: BotoClient, **part: str) -> dict[str, Any] | None:
        """Begin to read an object, or `part` of it. Return None if it is absent."""
        try:
            return s3.get_object(**self._object(key), **part)
        except ClientError as error:
            if is_absent(error):
                return None
            raise

    def _write(self, key: bytes, value: memoryview, s3: BotoClient) -> None:
        with Upload(value) as body:
            s3.put_object(**self._object(key), Body=body, ContentLength=len(value))

    def _delete_one(self, key: bytes, s3: BotoClient) -> None:
        try:
            s3.delete_object(**self._object(key))
        except ClientError as error:
            if not is_absent(error):
                raise

    def _list(self, position: dict[str, str], s3: BotoClient) -> dict[str, Any]:
        return s3.list_objects_v2(
            Bucket=self._bucket, Prefix=self._folder + NAME_PREFIX, **position
        )
