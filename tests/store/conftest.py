import contextlib
import datetime
import ipaddress
import itertools

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from kazoo.client import KazooClient

from orlop.store.zookeeper import ZooKeeperStore, parse_location
from tests.lab.zookeeper import Ensemble, free_port

_NUMBERS = itertools.count()


def self_signed(path):
    """A key and its certificate, for 127.0.0.1, in one file."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string(f"CN={path.stem}"), datetime.timedelta(1)
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    draft = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = draft.add_extension(names, critical=False).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(private + certificate.public_bytes(pem))
    return path


@pytest.fixture(scope="package")
def ensemble(tmp_path_factory):
    """One member. It also has a TLS port, which asks for a client's certificate."""
    folder, port = tmp_path_factory.mktemp("zookeeper"), free_port()
    server, client = self_signed(folder / "server.pem"), self_signed(folder / "client.pem")
    settings = {
        "serverCnxnFactory": "org.apache.zookeeper.server.NettyServerCnxnFactory",
        "secureClientPortAddress": "127.0.0.1",
        "secureClientPort": port,
        "ssl.keyStore.location": server,
        "ssl.trustStore.location": client,
        "ssl.hostnameVerification": "false",
    }
    with Ensemble(folder, settings=settings) as ensemble:
        ensemble.tls_port, ensemble.server_pem, ensemble.client_pem = port, server, client
        yield ensemble


@pytest.fixture
def zk_path():
    return f"/tests/store{next(_NUMBERS)}"


@pytest.fixture
def open_zookeeper(ensemble, zk_path):
    """Each call is another server's view of one store."""
    with contextlib.ExitStack() as undo:

        def open_store(url=None, timeout_s=30):
            store = ZooKeeperStore(parse_location(url or ensemble.url(zk_path)), timeout_s)
            return undo.enter_context(contextlib.closing(store))

        yield open_store


@pytest.fixture
def outsider(ensemble):
    client = KazooClient(ensemble.hosts, 30)
    client.start(60)
    yield client
    client.stop()
    client.close()
