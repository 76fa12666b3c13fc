"""Several real hosts on one machine, each with its own network, host name and container engine.

    with Lab(hosts=3) as lab:
        lab.hosts[0].docker("run", "-d", "-p", "8080:80", lab.image, "httpd", "-f", "-h", "/www")
        lab.hub.get(f"http://{lab.hosts[0].address}:8080/")

Tests that use it carry `@pytest.mark.docker`. It needs root and the Debian packages in packages.txt.
"""

from tests.lab.host import Host
from tests.lab.images import Image
from tests.lab.lab import LOGIN, Lab
from tests.lab.machine import Machine

__all__ = ["LOGIN", "Host", "Image", "Lab", "Machine"]
