"""Encrypts secrets, configs and registry logins before they reach the store."""

import hmac
import os
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from orlop.model.errors import Invalid, Unavailable
from orlop.model.files import write_private
from orlop.model.records import Content

_NONCE_BYTES = 12


class Sealer:
    def __init__(self, path: Path) -> None:
        self._path = path
        if not path.exists():
            write_private(path, os.urandom(64))
        key = path.read_bytes()
        if len(key) != 64:
            raise Invalid(f"{path} is damaged", "Put back the copy from a backup.")
        self._cipher = AESGCM(key[:32])
        self._naming_key = key[32:]

    def derive(self, purpose: str) -> str:
        """A secret that every holder of the key arrives at. No content's id can equal one."""
        return hmac.digest(self._naming_key, b"/" + purpose.encode(), "sha256").hex()

    def seal(self, app: str, plain: bytes) -> Content:
        # The id follows the content, so that a change shows. It is keyed, so that it gives no way to guess.
        digest = hmac.digest(self._naming_key, app.encode() + b"/" + plain, "sha256").hex()[:32]
        content_id = f"{app}/{digest}"
        nonce = os.urandom(_NONCE_BYTES)
        return Content(content_id, nonce + self._cipher.encrypt(nonce, plain, content_id.encode()))

    def open(self, content: Content) -> bytes:
        nonce, sealed = content.sealed[:_NONCE_BYTES], content.sealed[_NONCE_BYTES:]
        try:
            return self._cipher.decrypt(nonce, sealed, content.id.encode())
        except InvalidTag:
            raise Unavailable(
                f"{self._path} is not the key that the stored secrets were sealed with",
                "Put back the key that belongs with this store.",
            ) from None
