"""Large things, kept on disk by the hash of their content."""

import hashlib
import os
import tempfile
from collections.abc import Collection
from pathlib import Path

from orlop.model.errors import Invalid
from orlop.model.files import sync_folder
from orlop.model.validation import check_digest


class Upload:
    """A blob on its way in. It has its name only once it is whole, right and on the disk."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._hash = hashlib.sha256()
        descriptor, name = tempfile.mkstemp(dir=path.parent, prefix="upload-")
        self._file = os.fdopen(descriptor, "wb", buffering=0)
        self._temporary = Path(name)

    def write(self, data: bytes) -> None:
        self._hash.update(data)
        view = memoryview(data)
        while view:
            view = view[self._file.write(view) :]

    def finish(self) -> None:
        if self._hash.hexdigest() != self._path.name:
            raise Invalid(f"what was sent as blob {self._path.name} has another hash")
        os.fsync(self._file.fileno())
        self._temporary.replace(self._path)
        sync_folder(self._path.parent)

    def close(self) -> None:
        self._file.close()
        self._temporary.unlink(missing_ok=True)


class Blobs:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        directory.mkdir(mode=0o700, exist_ok=True)

    def path(self, digest: str) -> Path:
        check_digest(digest)
        return self._directory / digest

    def touch(self, digest: str) -> bool:
        """Whether it is here. If so it counts as new, and is not collected before its deploy arrives."""
        try:
            os.utime(self.path(digest))
        except FileNotFoundError:
            return False
        return True

    def upload(self, digest: str) -> Upload:
        return Upload(self.path(digest))

    def collect(self, needed: Collection[str], older_than: float) -> None:
        for path in self._directory.iterdir():
            try:
                if path.name not in needed and path.stat().st_mtime < older_than:
                    path.unlink()
            except FileNotFoundError:
                continue  # An upload has just ended.
