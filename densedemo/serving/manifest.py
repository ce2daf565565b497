"""What an export or an update says of itself, for `densedemo serve`. TensorFlow passes over this file."""

from pathlib import Path

import msgspec
from zlib_ng import zlib_ng

from densedemo.errors import DenseDemoError
from densedemo.files import Location
from densedemo.object_stores.paths import reaching

EXTRA = "assets.extra"  # the folder that a SavedModel leaves to others
MANIFEST = f"{EXTRA}/densedemo.json"
ROWS = f"{EXTRA}/rows.bin"
WARM_UP = f"{EXTRA}/tf_serving_warmup_requests"
# Through these signatures the weights are replaced, so they are the server's own.
UPDATE, ATTACH = "update", "attach"
# A SavedModel with a variable of this name is not whole without its manifest.
MARK = "has_manifest"
_FORMAT = 1
_BLOCK_BYTES = 1 << 22


class TableLayout(msgspec.Struct, frozen=True):
    """Where one table lies in `ROWS`. Without `slots` it has no index, and keys count from `first_key`."""

    rows: int
    row_bytes: int
    rows_offset: int
    slots: int
    slots_offset: int
    first_key: int


class Traits(msgspec.Struct, frozen=True):
    """What the definition of a signature does not tell.

    Attributes:
        takes_samples: whether its inputs must agree in their count of samples.
        is_batchable: whether joining requests along their first dimension leaves each one's answer as it is.
        ragged: the inputs that have all samples' keys in a row.
        lists: the inputs whose texts are lists.
        is_hexadecimal: whether its ids are written so. An integer could then mean its digits or its value.
        candidates: the inputs that have an entry for each candidate.
    """

    takes_samples: bool = False
    is_batchable: bool = False
    ragged: tuple[str, ...] = ()
    lists: tuple[str, ...] = ()
    candidates: tuple[str, ...] = ()
    is_hexadecimal: bool = False


class Manifest(msgspec.Struct, kw_only=True):
    """Describes one folder.

    Attributes:
        state: names the weights and rows, and how they are stored.
        since: for an update, the `state` that it leads from.
        tables: those in `ROWS`, if the tables are external.
        files: the size and the CRC-32 of each other file, by its path in the folder.
    """

    format: int = _FORMAT
    step: int
    state: str
    since: str | None = None
    signatures: dict[str, Traits] = {}
    tables: list[TableLayout] | None = None
    files: dict[str, tuple[int, int]] = {}

    def write(self, folder: Path) -> None:
        """Writes it into a folder that has all its other files."""
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        self.files = {path.relative_to(folder).as_posix(): _size_and_crc32(path) for path in paths}
        (folder / EXTRA).mkdir(exist_ok=True)
        content = msgspec.json.encode(self)
        checked = _Checked(zlib_ng.crc32(content), msgspec.Raw(content))
        (folder / MANIFEST).write_bytes(msgspec.json.encode(checked))

    def verify(self, folder: Path) -> None:
        """Refuses a folder whose files are not the ones that were written."""
        for name, wanted in self.files.items():
            if not (folder / name).is_file():
                raise DenseDemoError(f"{name} is missing")
            if _size_and_crc32(folder / name) != wanted:
                raise DenseDemoError(f"{name} is cut short, or fails its checksum")


class _Checked(msgspec.Struct):
    crc32: int
    manifest: msgspec.Raw


def read_manifest(folder: Location) -> Manifest | None:
    """Returns None for a folder without one, such as a SavedModel from elsewhere."""
    if not (path := folder / MANIFEST).is_file():
        return None
    try:
        with reaching(path), path.open("rb") as file:
            checked = msgspec.json.decode(file.read(), type=_Checked)
        if zlib_ng.crc32(bytes(checked.manifest)) != checked.crc32:
            raise DenseDemoError(f"{MANIFEST} fails its checksum")
        manifest = msgspec.json.decode(checked.manifest, type=Manifest)
    except (msgspec.MsgspecError, UnicodeError) as error:
        raise DenseDemoError(f"{MANIFEST} makes no sense ({error})") from error
    if manifest.format > _FORMAT:
        raise DenseDemoError(f"it has the format {manifest.format}, which needs a newer densedemo")
    return manifest


def _size_and_crc32(path: Path) -> tuple[int, int]:
    crc32 = 0
    with open(path, "rb") as file:
        while block := file.read(_BLOCK_BYTES):
            crc32 = zlib_ng.crc32(block, crc32)
        return file.tell(), crc32
