"""The backup file, which is a tar of

manifest.json   what it holds, with the hash of each of the next two kinds
records         every record, as MessagePack, compressed
keys/NAME       the CA and the secrets key, unless they were left out
blobs/DIGEST
"""

import hashlib
import os
import tarfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec

from orlop.model.errors import Invalid
from orlop.model.files import disk_error, sync_folder
from orlop.store import base
from orlop.store.base import Write
from orlop.store.blobs import Blobs

_CHUNK_BYTES = 2**20
_MOST_MANIFEST_BYTES = 2**26


class Manifest(msgspec.Struct, frozen=True):
    format: int
    version: str
    time: float
    keys_mark: str  # Tells whether a key that was kept apart is the right one.
    has_ca: bool = False
    blobs: tuple[str, ...] = ()
    lost_blobs: tuple[str, ...] = ()  # Needed, but no running server had them.
    hashes: dict[str, str] = {}


class _Format(msgspec.Struct):
    format: int


def pack(
    manifest: Manifest, records: Sequence[Write], keys: Mapping[str, bytes], blobs: Blobs
) -> Iterator[bytes]:
    files = {"records": zlib.compress(msgspec.msgpack.encode(records), 1)}
    files |= {f"keys/{name}": key for name, key in keys.items()}
    hashes = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    head = msgspec.json.format(msgspec.json.encode(msgspec.structs.replace(manifest, hashes=hashes)))
    for name, data in {"manifest.json": head, **files}.items():
        yield from _member(name, len(data), manifest.time, [data])
    for digest in manifest.blobs:
        with blobs.path(digest).open("rb") as file:
            chunks = iter(lambda: file.read(_CHUNK_BYTES), b"")
            yield from _member(f"blobs/{digest}", os.fstat(file.fileno()).st_size, manifest.time, chunks)
    yield bytes(2 * tarfile.BLOCKSIZE)


def _member(name: str, size: int, time: float, chunks: Iterable[bytes]) -> Iterator[bytes]:
    info = tarfile.TarInfo(name)
    info.size, info.mtime, info.mode = size, int(time), 0o600
    yield info.tobuf(tarfile.PAX_FORMAT)
    yield from chunks
    if padding := -size % tarfile.BLOCKSIZE:
        yield bytes(padding)


def save(path: Path, chunks: Iterable[bytes]) -> "Manifest":
    """It takes its name only after it has been read back, so a failure never costs an earlier backup."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with _writing(path):
            file = open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb", 0)  # noqa: SIM115
        with file:
            for chunk in chunks:
                with _writing(path):
                    view = memoryview(chunk)
                    while view:
                        view = view[file.write(view) :]
            with _writing(path):
                os.fsync(file.fileno())
        with closing(Backup(draft, name="the new backup")) as backup:
            backup.check_blobs()
        with _writing(path):
            draft.replace(path)
            sync_folder(path.parent)
        return backup.manifest
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise disk_error(path, error) from error


class Backup:
    """A backup, open for reading. Nothing is given out that does not match its hash."""

    def __init__(self, path: Path, name: str = "") -> None:
        self._name = name or str(path)
        try:
            self._tar = tarfile.open(path)  # noqa: SIM115
        except (tarfile.TarError, EOFError, zlib.error) as error:
            raise self._foreign() from error
        except OSError as error:
            raise Invalid(f"cannot read {path}: {error.strerror or error}") from error
        try:
            self.manifest = self._read_manifest()
            files = {
                name: b"".join(self._chunks(name, digest)) for name, digest in self.manifest.hashes.items()
            }
            self.keys = {name[5:]: data for name, data in files.items() if name.startswith("keys/")}
            with self._reading():
                self.records = msgspec.msgpack.decode(zlib.decompress(files["records"]), type=list[Write])
        except BaseException:
            self.close()
            raise

    def blob(self, digest: str) -> Iterator[bytes]:
        """Raises at the end, if what it gave was wrong."""
        return self._chunks(f"blobs/{digest}", digest)

    def check_blobs(self) -> None:
        for digest in self.manifest.blobs:
            for _ in self.blob(digest):
                pass

    def close(self) -> None:
        self._tar.close()

    def _read_manifest(self) -> Manifest:
        with self._reading():
            # The first member alone, so that some other large archive is refused without being read.
            first = self._tar.next()
            if not (first and first.name == "manifest.json" and first.isfile()):
                raise self._foreign()
            file = self._tar.extractfile(first)
            assert file
            data = file.read(_MOST_MANIFEST_BYTES)
        try:
            found = msgspec.json.decode(data, type=_Format).format
            base.check_format(found, self._name)
            if found < 1:
                raise self._foreign()
            return msgspec.json.decode(data, type=Manifest)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise self._foreign() from error

    def _chunks(self, name: str, digest: str) -> Iterator[bytes]:
        found = hashlib.sha256()
        with self._reading():
            file = self._tar.extractfile(name)
            while file and (chunk := file.read(_CHUNK_BYTES)):
                found.update(chunk)
                yield chunk
        if found.hexdigest() != digest:
            raise Invalid(f"{self._name} is damaged: {name} does not match its hash")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (tarfile.TarError, KeyError, EOFError, OSError, zlib.error, msgspec.DecodeError) as error:
            raise Invalid(f"{self._name} is damaged or cut short: {error}") from error

    def _foreign(self) -> Invalid:
        return Invalid(f"{self._name} is not a backup made by `orlop backup`")
