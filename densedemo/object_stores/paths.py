"""Paths in object stores, which pyarrow's file systems read and write with their usual credentials."""

import functools
import io
import os
import re
import secrets
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, BinaryIO, Literal, NamedTuple

from densedemo.errors import DenseDemoError

if TYPE_CHECKING:
    import pyarrow.fs

# Each scheme that users write, with pyarrow's name for it. Spark and Hadoop write s3a.
SCHEMES = (("s3", "s3"), ("s3a", "s3"), ("gs", "gs"), ("gcs", "gs"), ("hdfs", "hdfs"))
_URL = re.compile(r"(?P<scheme>[a-z0-9]+)://(?P<authority>[^/]*)(?P<key>.*)", re.DOTALL)
_CREDENTIALS = re.compile(
    r"\b(s3a?|gc?s)://[^/,]*[:@]|://[^/@]*:[^/@]*@"
    r"|://.*[?&](endpoint_override|region|scheme|\w+_(key|token)|X-(Amz|Goog)-[\w-]+)="
)
# pyarrow raises the same errors both for a store that fails and for a file that makes no sense.
_FAULT = re.compile(r"AWS Error|google::cloud|HDFS|libhdfs|libjvm|resolving region")
_BUFFER_BYTES = 1 << 22
_ATTEMPTS = 5  # of each request to S3, with growing pauses between them
_SECONDS_OF_RETRIES = 60  # of each request to Google, whose own limit is a quarter of an hour


class StoreError(DenseDemoError):
    """An object store cannot be reached, or refuses a request. That says nothing about its files."""


class AccessDeniedError(StoreError):
    """The store refuses the credentials, or they lack the right to this path."""


class Entry(NamedTuple):
    """A file or a folder in a listing. `modified` is in seconds by the store's own clock."""

    path: "ObjectPath"
    is_file: bool
    size: int
    modified: float


def refuse_credentials(text: str) -> None:
    """Refuses a URL that has a secret in it, before any message or record can repeat it."""
    if _CREDENTIALS.search(text):
        raise DenseDemoError(
            "a URL has credentials or settings in it, which would reach logs and records. Give them in "
            "the environment instead, as AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL."
        )


@contextmanager
def reaching(path: object) -> Iterator[None]:
    """Turns a store's failure into a StoreError that names `path`."""
    try:
        yield
    except FileNotFoundError:
        raise
    except (OSError, ValueError) as error:
        if not _FAULT.search(reason := " ".join(str(error).split())):
            raise
        kind, cure = (
            StoreError,
            "Check that the store is up, and the endpoint, the region and the credentials",
        )
        if re.search("NO_SUCH_BUCKET|Bucket .* not found", reason):
            cure = "Check the bucket's name, or create it"
        elif re.search(
            "ACCESS_DENIED|SIGNATURE|ACCESS_KEY|status 403|PERMISSION_DENIED|OAuth2", reason
        ):
            kind = AccessDeniedError
            cure = "The store refuses the credentials: check the keys and their rights"
        raise kind(f"cannot reach {path} ({reason.rstrip('. ')}). {cure}.") from error


@dataclass(frozen=True, order=True)
class ObjectPath:
    """A file or a folder in an object store. Where `pathlib.Path` has the same method, it means the same.

    Attributes:
        root: the scheme with the bucket or the host, such as `s3://logs`.
        key: the rest, from its first slash on.
    """

    root: str
    key: PurePosixPath

    @classmethod
    def parse(cls, url: str) -> "ObjectPath | None":
        """Returns the path that a URL names, or None for any text that is no URL of a store."""
        match = _URL.fullmatch(url)
        if not match or match["scheme"] not in dict(SCHEMES):
            return None
        refuse_credentials(url)
        if not match["authority"] and match["scheme"] != "hdfs":
            raise DenseDemoError(f"{url} names no bucket. Write {match['scheme']}://BUCKET/PATH.")
        key = PurePosixPath("/", match["key"].lstrip("/"))
        return cls(f"{match['scheme']}://{match['authority']}", key)

    def __str__(self) -> str:
        return f"{self.root}{self.key}".removesuffix("/")

    def __truediv__(self, name: str) -> "ObjectPath":
        return ObjectPath(self.root, self.key / name)

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def suffix(self) -> str:
        return self.key.suffix

    @property
    def parent(self) -> "ObjectPath":
        return ObjectPath(self.root, self.key.parent)

    def with_name(self, name: str) -> "ObjectPath":
        return self.parent / name

    # Reading

    def entry(self) -> Entry | None:
        """Returns what lies here, if anything."""
        with self._file_system() as files:
            info = files.get_file_info(self._in_store)
        return self._entry_of(info) if info.type.name != "NotFound" else None

    def exists(self) -> bool:
        return bool(self.entry())

    def is_file(self) -> bool:
        return bool((entry := self.entry()) and entry.is_file)

    def is_dir(self) -> bool:
        return bool((entry := self.entry()) and not entry.is_file)

    def entries(self, recursive: bool = False) -> list[Entry]:
        """Returns what this folder holds, which is nothing if there is no such folder."""
        if recursive or not self.root.startswith("g"):
            return self._listed(recursive)
        # Of Google's folders, pyarrow shows only those that were made as objects of their own.
        inside = {}
        for entry in self._listed(recursive=True):
            name, *deeper = entry.path.key.relative_to(self.key).parts
            inside[name] = Entry(self / name, False, 0, 0) if deeper else entry
        return list(inside.values())

    def files(self) -> list[Entry]:
        """Returns the files that lie directly in this folder."""
        return [entry for entry in self._listed(recursive=False) if entry.is_file]

    def _listed(self, recursive: bool) -> list[Entry]:
        import pyarrow.fs

        selector = pyarrow.fs.FileSelector(
            self._in_store, allow_not_found=True, recursive=recursive
        )
        with self._file_system() as files, suppress(NotADirectoryError):
            return list(map(self._entry_of, files.get_file_info(selector)))
        return []

    def absence(self) -> str:
        """Returns the words for a path that does not exist, which name the bucket if that is the cause."""
        bucket = ObjectPath(self.root, PurePosixPath("/"))
        return f"{self} does not exist" if bucket.exists() else f"there is no bucket {bucket}"

    def open(self, mode: Literal["rb"] = "rb", buffering: int = _BUFFER_BYTES) -> BinaryIO:
        """Opens the file for reading. Each read beyond the buffer is a request; make it in `reaching`."""
        with self._file_system() as files:
            file = files.open_input_file(self._in_store)
        return io.BufferedReader(file, buffering) if buffering else file

    def download(self, target: Path, on_progress: Callable[[], object] = lambda: None) -> None:
        with reaching(self), self.open(buffering=0) as source, open(target, "wb") as file:
            while data := source.read(4 * _BUFFER_BYTES):
                file.write(data)
                on_progress()

    # Writing

    @contextmanager
    def writer(self) -> Iterator[BinaryIO]:
        """Yields a stream into this file. If the block fails, a part of the file may appear."""
        with self._file_system() as files:
            if self._is_hdfs:
                files.create_dir(self.parent._in_store)
            with files.open_output_stream(self._in_store, compression=None) as stream:
                yield stream

    def write_bytes(self, data: bytes) -> None:
        """Makes a small file appear whole, or not at all."""
        with tempfile.NamedTemporaryFile() as file:
            file.write(data)
            file.flush()
            self.upload(Path(file.name))

    def upload(self, source: Path) -> None:
        """Makes a copy of a local file appear here whole, or not at all.

        Arrow copies it in one call, because a stream that Python's Ctrl-C leaves would publish its part.
        """
        import pyarrow.fs

        with self._published() as target, self._file_system() as files:
            pyarrow.fs.copy_files(
                str(source.absolute()),
                target._in_store,
                source_filesystem=pyarrow.fs.LocalFileSystem(),
                destination_filesystem=files,
            )

    def unlink(self) -> None:
        """Removes the file, if it is there."""
        with self._file_system() as files, suppress(FileNotFoundError):
            files.delete_file(self._in_store)

    def mkdir(self) -> None:
        """Makes an empty folder in one that exists. In a bucket, that is an object without content."""
        with self._file_system() as files:
            # Only S3 takes a prefix for a parent, and there a user may lack the rights to those above.
            files.create_dir(self._in_store, recursive=not self.root.startswith("s3"))

    def remove_tree(self, keep_folder: bool = False) -> None:
        """Removes all in the folder, in no particular order."""
        with self._file_system() as files, suppress(FileNotFoundError):
            (files.delete_dir_contents if keep_folder else files.delete_dir)(self._in_store)

    @contextmanager
    def _published(self) -> Iterator["ObjectPath"]:
        """Yields where to write. An object appears only once it is whole, but a file of HDFS at once."""
        if not self._is_hdfs:
            yield self
            return
        hidden = self.with_name(f".densedemo-{secrets.token_hex(6)}.tmp")
        with self._file_system() as files:
            files.create_dir(self.parent._in_store)
            yield hidden
            self.unlink()  # HDFS renames onto no file that exists.
            files.move(hidden._in_store, self._in_store)

    @property
    def _is_hdfs(self) -> bool:
        return self.root.startswith("hdfs:")

    @property
    def _bucket(self) -> str:
        return "" if self._is_hdfs else self.root.partition("://")[2]

    @property
    def _in_store(self) -> str:
        return f"{self._bucket}{self.key}".removesuffix("/") or "/"

    def _entry_of(self, info: "pyarrow.fs.FileInfo") -> Entry:
        key = PurePosixPath("/", info.path.removeprefix(self._bucket).lstrip("/"))
        modified = (info.mtime_ns or 0) / 1e9
        return Entry(ObjectPath(self.root, key), info.is_file, info.size or 0, modified)

    @contextmanager
    def _file_system(self) -> Iterator["pyarrow.fs.FileSystem"]:
        with reaching(self):
            yield _connect(self.root)


@functools.cache
def _connect(root: str) -> "pyarrow.fs.FileSystem":
    import pyarrow.fs

    scheme, _, authority = root.partition("://")
    try:
        if scheme == "hdfs":
            return pyarrow.fs.FileSystem.from_uri(f"{root}/")[0]
        if dict(SCHEMES)[scheme] == "gs":
            return pyarrow.fs.GcsFileSystem(retry_time_limit=timedelta(seconds=_SECONDS_OF_RETRIES))
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        attempts = int(os.environ.get("AWS_MAX_ATTEMPTS") or _ATTEMPTS)
        return pyarrow.fs.S3FileSystem(
            endpoint_override=endpoint or None,
            region=region or ("us-east-1" if endpoint else pyarrow.fs.resolve_s3_region(authority)),
            retry_strategy=pyarrow.fs.AwsStandardS3RetryStrategy(attempts),
            background_writes=False,  # They would queue a whole table in memory.
        )
    except (ValueError, pyarrow.ArrowNotImplementedError) as error:
        raise StoreError(f"cannot reach {root} ({error}). Check the URL.") from error
