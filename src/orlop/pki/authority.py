"""The cluster's own CA, and the certificates that its servers present."""

import ipaddress
import ssl
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from orlop.model.errors import Invalid
from orlop.model.files import write_private
from orlop.pki.trust import SERVER_NAME, fingerprint_of

_PEM = serialization.Encoding.PEM
_CA_LIFE = timedelta(days=30 * 365)
_SERVER_LIFE = timedelta(days=90)
_CLOCK_SKEW = timedelta(days=1)


class Authority:
    """Lives in `ca.key`, with its certificate. `ca.crt` is the public half, for tools such as curl."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        path = directory / "ca.key"
        if not path.exists():
            write_private(path, _new_authority())
        try:
            key = serialization.load_pem_private_key(path.read_bytes(), None)
            self._certificate = x509.load_pem_x509_certificate(path.read_bytes())
            if not isinstance(key, ec.EllipticCurvePrivateKey):
                raise TypeError("not an elliptic-curve key")
        except (ValueError, TypeError) as error:
            raise Invalid(f"{path} is damaged", "Put back the copy from a backup.") from error
        self._key = key
        self.expires_at = self._certificate.not_valid_after_utc
        self.fingerprint = fingerprint_of(self._certificate.public_bytes(serialization.Encoding.DER))
        write_private(directory / "ca.crt", self._certificate.public_bytes(_PEM))

    def client_context(self) -> ssl.SSLContext:
        """For calling the cluster's other servers."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.load_verify_locations(cadata=self._certificate.public_bytes(serialization.Encoding.DER))
        return context

    def server_context(self, hosts: Iterable[str]) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.num_tickets = 0  # No client of ours resumes a session.
        self.renew(context, hosts)
        return context

    def renew(self, context: ssl.SSLContext, hosts: Iterable[str]) -> None:
        """Gives new connections a fresh certificate. Open ones carry on."""
        key = ec.generate_private_key(ec.SECP256R1())
        names = [_general_name(host) for host in dict.fromkeys((SERVER_NAME, *hosts))]
        certificate = (
            _draft(_subject("Orlop server"), self._certificate.subject, key, _SERVER_LIFE)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.SubjectAlternativeName(names), critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), False)
            .sign(self._key, hashes.SHA256())
        )
        path = self._directory / "server.pem"
        chain = certificate.public_bytes(_PEM) + self._certificate.public_bytes(_PEM)
        write_private(path, _key_pem(key) + chain)
        context.load_cert_chain(path)


def _new_authority() -> bytes:
    key = ec.generate_private_key(ec.SECP256R1())
    usage = x509.KeyUsage(
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=True,
        crl_sign=True,
        encipher_only=False,
        decipher_only=False,
    )
    certificate = (
        _draft(_subject("Orlop CA"), _subject("Orlop CA"), key, _CA_LIFE)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(usage, critical=True)
        .sign(key, hashes.SHA256())
    )
    return _key_pem(key) + certificate.public_bytes(_PEM)


def _draft(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey, life: timedelta
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return x509.CertificateBuilder(
        issuer, subject, key.public_key(), x509.random_serial_number(), now - _CLOCK_SKEW, now + life
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)


def _subject(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host.encode("idna").decode())


def _key_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
