"""The network on three real engines, each behind a firewall that has only the rules of the manual."""

import json
import os
import re
import socket
import threading
from contextlib import ExitStack, contextmanager, suppress

import dns.message
import dns.rrset
import psutil
import pytest
import yaml

from tests.lab.images import from_debian
from tests.network.support import (
    WEB,
    App,
    Inside,
    Load,
    ask,
    documented,
    get,
    on_node,
    raise_firewall,
    tool,
)
from tests.support import until

pytestmark = [pytest.mark.docker, pytest.mark.slow]

CHECKED = {"x-orlop": {"healthcheck": {"http": "/", "port": 80}}}


@pytest.fixture(scope="module")
def twins(lab, cluster):
    """Two apps from one file. Both webs are on h1, and both databases on h2."""
    image = lab.push("redis:1", from_debian("redis-server", "redis-cli"), **WEB)
    database = {"image": image, "command": "redis-server --protected-mode no", **on_node("h2")}
    apps = App(cluster, "shop"), App(cluster, "blog")
    for app in apps:
        app.up({"web": {"image": image, "ports": ["80"], **on_node("h1")}, "db": database})
    return apps


def talk(web, word):
    """Whether it can keep a word in its database, through the container's own resolver and a real client."""
    return web.shell(f"timeout 3 redis-cli -h db set owner {word}", check=False) == "OK"


def test_an_empty_cluster_moves_to_another_range(cluster, lab):
    """It comes first, so that the other tests run on what it leaves."""

    def subnets():
        return [node.network.subnet for node in ask(cluster, "nodes")]

    until(lambda: all(subnets()), "the nodes to join")
    ask(cluster, "change_network", range="10.40.0.0/16")
    until(lambda: all(subnet.startswith("10.40.") for subnet in subnets()), "the new subnets")
    for host in lab.hosts:
        routes = host.shell("ip route | grep orlop").splitlines()
        assert routes and all(route.startswith("10.40.") for route in routes)


def test_each_app_reaches_its_own_database_and_no_other(twins):
    shop, blog = (app.inside("web") for app in twins)
    assert talk(shop, "shop") and talk(blog, "blog")
    assert shop.shell("redis-cli -h db get owner; redis-cli -h db.shop.internal get owner") == "shop\nshop"
    assert f"addr={shop.address}:" in shop.shell("redis-cli -h db client list")

    ours, theirs = ([*web.look_up("db"), *web.look_up("tasks.db")] for web in (shop, blog))
    assert shop.reached(*ours, *theirs, port=6379) == set(ours) and len({*ours, *theirs}) == 4
    assert shop.reached(shop.address, blog.address, *blog.look_up("web")) == {shop.address}
    assert shop.look_up("db.blog.internal") == "SERVFAIL"  # Forwarded, as any name that it does not know.
    assert shop.get("web") == shop.id  # By way of its own service's address.


def test_compose_networks_and_names(new_app, lab, web):
    app, other = new_app("site"), new_app("other")
    other.up(
        {"api": {"image": web, "networks": ["joint"], **on_node("h3")}}, networks={"joint": {"name": "joint"}}
    )
    services = {
        "front": {"image": web, "networks": ["default", "back", "joint"], **on_node("h1")},
        "store": {"image": web, "container_name": "vault", "networks": {"back": {"aliases": ["Kept"]}}},
        "pair": {"image": web, "expose": ["80"], "deploy": {"replicas": 2, "endpoint_mode": "dnsrr"}},
        "sidecar": {"image": web, "network_mode": "service:front", "command": "httpd -f -p 81 -h /www"},
        "bare": {"image": web, "network_mode": "host", "command": "httpd -f -p 82 -h /www", **on_node("h2")},
        "hermit": {"image": web, "network_mode": "none"},
    }
    app.up(services, networks={"back": {"internal": True}, "joint": {"external": True}})
    front, store, api = app.inside("front"), app.inside("store"), other.inside("api")
    pair = [Inside(app.hosts[task.node], task.id) for task in app.tasks("pair")]

    assert [front.get(name) for name in ("store", "vault", "kept", "api")] == [store.id] * 3 + [api.id]
    assert front.look_up("pair") == front.look_up("tasks.pair", tcp=True) == sorted(p.address for p in pair)
    assert front.look_up("store") != front.look_up("tasks.store") == [store.address]
    assert front.look_up("store", "AAAA") == [] and front.look_up("gone.site.internal") == "NXDOMAIN"
    records = front.look_up("_80._tcp.pair", "SRV")
    assert {front.get(record.split()[3], int(record.split()[2])) for record in records} == {
        p.id for p in pair
    }

    everyone = [each.address for each in (front, store, api, *pair)]
    assert store.reached(*everyone) == {front.address, store.address}
    assert api.reached(*everyone) == {front.address, api.address}
    assert pair[0].reached(*everyone) == {front.address, *(each.address for each in pair)}
    assert front.reached(lab.hub.address, port=5000) and not store.reached(lab.hub.address, port=5000)

    assert app.inside("sidecar").shell("timeout 5 wget -qO- store") == store.id
    assert front.look_up("store")[0] in front.shell(
        "nslookup -type=a store. 127.0.0.11"
    )  # As in many a file.
    assert store.get("front", 81) == app.hosts["h2"].call(get, "127.0.0.1", 82) == "hello"
    assert "eth0" not in app.inside("hermit").shell("ip link")

    with lab.hub.call(socket.socket, socket.AF_INET, socket.SOCK_DGRAM) as upstream:
        upstream.bind((lab.hub.address, 53))
        answering = answer_once(upstream, "192.0.2.7")
        assert store.look_up("example.org") == "NXDOMAIN"
        assert front.look_up("example.org") == ["192.0.2.7"]
        answering.join()


def answer_once(upstream, address):
    def answer():
        data, client = upstream.recvfrom(512)
        response = dns.message.make_response(dns.message.from_wire(data))
        response.answer.append(dns.rrset.from_text(response.question[0].name, 5, "IN", "A", address))
        upstream.sendto(response.to_wire(), client)

    upstream.settimeout(30)
    thread = threading.Thread(target=answer)
    thread.start()
    return thread


def test_a_container_is_held_to_its_own_address(twins):
    shop, blog = (app.inside("web") for app in twins)
    database = twins[1].inside("db")
    with ExitStack() as stack:
        listener, honest, mistaken = (
            stack.enter_context(each.call(socket.socket, socket.AF_INET, socket.SOCK_DGRAM))
            for each in (database, blog, shop)
        )
        listener.bind(("", 9000))
        listener.settimeout(10)
        mistaken.setsockopt(socket.IPPROTO_IP, socket.IP_TRANSPARENT, 1)
        mistaken.bind((blog.address, 0))
        mistaken.sendto(b"shop", (database.address, 9000))
        honest.sendto(b"blog", (database.address, 9000))
        assert listener.recv(10) == b"blog"


def test_every_cpu_shares_in_receiving_from_the_tunnel(twins, lab):
    script = "mount -t sysfs sysfs /sys; cat /sys/class/net/orlop1/queues/rx-0/rps_cpus"
    mask = lab.hosts[0].run(["unshare", "--mount", "sh", "-ec", script]).stdout
    assert int(mask.replace(",", ""), 16).bit_count() == len(os.sched_getaffinity(0))


def test_a_flushed_firewall_closes_the_network_until_the_agent_mends_it(twins, cluster, lab):
    shop, blog = (app.inside("db") for app in twins)
    cluster.agents["h2"].kill()
    assert shop.look_up("tasks.db") == [shop.address]

    lab.hosts[1].run(["nft", "flush", "ruleset"])
    assert not shop.reached(blog.address, port=6379)
    raise_firewall(lab.hosts[1])
    cluster.start_agents("h2")
    until(lambda: shop.reached(*twins[0].inside("web").look_up("tasks.web")), "the rules to be back")

    lab.hosts[1].run(["nft", "delete", "table", "inet", "orlop"])
    until(lambda: talk(twins[0].inside("web"), "shop"), "the table to be back")
    assert not shop.reached(blog.address, port=6379)


def test_a_node_that_reboots_without_the_server_is_back_on_the_network(twins, cluster, lab):
    shop, blog = (app.inside("web") for app in twins)
    (theirs,), (database,) = blog.look_up("tasks.db"), twins[0].tasks("db")
    cluster.server.kill()
    try:
        lab.hosts[1].power_cycle()
        raise_firewall(lab.hosts[1])
        cluster.agents["h2"].start()

        until(lambda: talk(shop, "shop") and talk(blog, "blog"), "both databases")
        assert shop.shell("redis-cli -h db get owner") == "shop"
        assert not shop.reached(theirs, port=6379)
        assert Inside(lab.hosts[1], database.id).get("web") == shop.id
    finally:
        before = {name: cluster.connections(name) for name in cluster.agents}
        cluster.start_server()
        until(lambda: all(cluster.connections(name) > before[name] for name in before), "the agents")


def test_no_request_fails_through_an_update_a_drain_a_scale_down_and_restarts(new_app, cluster, lab, web):
    app = new_app("busy")
    deploy = {"replicas": 3, "update_config": {"order": "start-first", "parallelism": 2, "monitor": "0s"}}
    service = {"image": web, "ports": ["8080:80"], "deploy": deploy, **CHECKED}
    app.up({"web": service})
    first, addresses = app.ids("web"), [host.address for host in lab.hosts]
    until(lambda: all(lab.hub.call(get, address, 8080) for address in addresses), "every node to answer")

    with Load(lab.hub, addresses, 8080) as load:
        load.wait_for(first)
        app.up({"web": {**service, "environment": {"VERSION": "2"}}})
        assert first.isdisjoint(app.ids("web"))
        load.wait_for(app.ids("web"))

        cluster.orlop("node", "drain", "h3")
        assert {task.node for task in app.tasks("web")} <= {"h1", "h2"}
        load.wait_for(app.ids("web"))
        ask(cluster, "change_node", "h3", availability="active")

        cluster.orlop("scale", "-p", app.name, "web=1")
        (last,) = app.tasks("web")
        load.wait_for([last.id])

        with lab.hub.call(socket.create_connection, (addresses[2], 8080), 10) as held:
            for name in (last.node, "h3"):
                cluster.agents[name].kill()
            load.wait_for([last.id])
            cluster.start_agents(last.node, "h3")
            held.sendall(b"GET / HTTP/1.0\r\n\r\n")
            assert held.makefile().read().endswith(f"{last.id}\n")
        load.wait_for([last.id])
    assert app.ids("web") == {last.id} and load.failures == []


def test_udp_loopback_taken_ports_and_chosen_addresses(new_app, cluster, lab, web):
    app, (h1, h2, h3) = new_app("ports"), lab.hosts
    ports = ["5353:53/udp", "127.0.0.1:8081:80", "8082:80"]
    with ExitStack() as stack:
        app.up({"web": {"image": web, "ports": ports, **on_node("h2")}})
        task = app.inside("web")
        until(lambda: h1.call(get, "127.0.0.1", 8081) == task.id, "the forwarder")
        assert task.get(h1.address, 8082) == task.get(h2.address, 8082) == task.id
        assert lab.hub.call(get, h2.address, 8081, None, 1) is None

        client = stack.enter_context(lab.hub.call(socket.socket, socket.AF_INET, socket.SOCK_DGRAM))
        client.connect((h1.address, 5353))
        assert echoes(client, task)
        taken = stack.enter_context(h3.call(socket.create_server, ("", 8083)))
        # `orlop up` would refuse the port, but it asks only the nodes that are connected.
        cluster.agents["h3"].kill()
        app.up({"web": {"image": web, "ports": [*ports, "8083:80"], **on_node("h2")}})
        cluster.start_agents("h3")
        task = app.inside("web")
        assert echoes(client, task)  # The same flow, whose first task has gone.

        until(lambda: "8083/tcp does not answer" in str(ask(cluster, "why_node", "h3")), "the warning")
        h3.call(socket.create_connection, (h3.address, 8083), 10).close()
        taken.settimeout(10)
        taken.accept()[0].close()
    until(lambda: lab.hub.call(get, h3.address, 8083, None, 1) == task.id, "the port to be taken up")

    cluster.orlop("network", "set", "--publish-on", h1.address)
    try:
        until(lambda: not lab.hub.call(get, h2.address, 8082, None, 1), "h2 to stop answering")
        until(lambda: lab.hub.call(get, h1.address, 8082, None, 1) == task.id, "h1 to answer")
        assert task.get("web") == task.id
    finally:
        ask(cluster, "change_network", publish_on=())


def echoes(client, task):
    with task.call(socket.socket, socket.AF_INET, socket.SOCK_DGRAM) as server:
        server.bind(("", 53))
        for each in (client, server):
            each.settimeout(0.5)

        def exchange():
            with suppress(OSError):
                client.send(b"ping")
                server.sendto(b"pong", server.recvfrom(10)[1])
                return client.recv(10) == b"pong"

        return until(exchange, "an answer over UDP")


def test_traefik_nginx_and_prometheus_follow_an_update(new_app, cluster, lab, web):
    edge, app, h1 = new_app("edge"), new_app("routed"), lab.hosts[0]
    settings = cluster.orlop("network", "token", "--config", "traefik").stdout
    settings += 'entryPoints: {web: {address: ":80"}}\nglobal: {checkNewVersion: false}\n'
    proxy = yaml.safe_load(documented("discovery.md", "yaml"))
    image = lab.push("servers:1", from_debian("nginx") | {"nginx.conf": NGINX}, StopSignal="SIGKILL")
    mounted = {"image": image, "entrypoint": "/traefik", "volumes": [f"{tool('traefik')}:/traefik:ro"]}
    proxy["services"]["traefik"] |= mounted
    edge.up(files={"traefik.yml": settings}, **proxy)

    routed = yaml.safe_load(documented("discovery.md", "yaml", 1))
    deploy = {"replicas": 3, "update_config": {"parallelism": 0, "monitor": "0s"}}
    service = routed["services"]["web"]
    service |= {"image": web, "expose": ["80"], "deploy": deploy, **CHECKED}
    service["labels"] |= {"prometheus.io/scrape": "true"}
    routed["services"]["nginx"] = {
        "image": image,
        "command": "nginx -e stderr -c /nginx.conf",
        "ports": ["8090:80"],
    }
    app.up(**routed)
    first, nginx = app.ids("web"), app.ids("nginx")
    assert len({task.node for task in app.tasks("web")}) > 1
    until(lambda: lab.hub.call(get, h1.address, 80, "shop.example.com"), "Traefik's route")
    assert lab.hub.call(get, h1.address, 80, "other.example.com") is None

    with (
        prometheus(cluster, lab.hosts[2]) as scraped,
        Load(lab.hub, [h1.address], 80, "shop.example.com") as through_traefik,
        Load(lab.hub, [h1.address], 8090) as through_nginx,
    ):
        for load in (through_traefik, through_nginx):
            load.wait_for(first)
        until(lambda: scraped() == first, "Prometheus to reach the tasks")
        service["environment"] = {"VERSION": "2"}
        app.up(**routed)
        second = app.ids("web")
        for load in (through_traefik, through_nginx):
            load.wait_for(second)
        until(lambda: scraped() == second, "Prometheus to reach the new tasks")
    assert len(second - first) == 3 and app.ids("nginx") == nginx


NGINX = """
daemon off; user root root; pid /tmp/pid; events {}
http {
    access_log off;
    client_body_temp_path /tmp; proxy_temp_path /tmp; fastcgi_temp_path /tmp; uwsgi_temp_path /tmp;
    scgi_temp_path /tmp;
    server { location / { proxy_pass http://web; proxy_next_upstream off; } }
}
"""


@contextmanager
def prometheus(cluster, host):
    """Runs it on a node. Gives the ids of the tasks whose servers it has had an answer from."""
    settings = cluster.orlop("network", "token", "--config", "prometheus").stdout.replace(": 15s", ": 1s")
    settings = settings.replace("/etc/prometheus/orlop-ca.crt", str(cluster.server.directory / "ca.crt"))
    folder = host.directory / "prometheus"
    folder.mkdir()
    path = folder / "prometheus.yml"
    path.write_text(f"global: {{scrape_interval: 1s}}\n{settings}")
    flags = [f"--config.file={path}", "--web.listen-address=127.0.0.1:9090", "--log.level=warn"]

    def scraped():
        answer = host.get("http://127.0.0.1:9090/api/v1/targets")
        targets = json.loads(answer)["data"]["activeTargets"] if answer else []
        return {
            target["discoveredLabels"]["__meta_orlop_task"]
            for target in targets
            if "404" in target["lastError"] and target["labels"]["service"] == "web"
        }

    with host.popen([tool("prometheus"), *flags], cwd=folder) as process:
        try:
            yield scraped
        finally:
            process.kill()


def faults(cluster, *nodes):
    return {
        (diagnosis.node, check.subject): f"{check.message}\n{check.remedy}"
        for diagnosis in ask(cluster, "doctor", nodes)
        for check in diagnosis.checks
        if check.verdict != "ok" and check.subject != "node"
    }


def test_vxlan_is_taken_only_from_nodes(twins, lab, cluster):
    """The hub has an address that the firewalls admit, but it is no node."""
    h2 = lab.hosts[1]
    counter = "grep orlop1 /proc/net/dev | awk '{print $3}'"
    link = (
        "ip link add stray up type vxlan id 7400 dstport 4789 remote $1; ip addr add 192.0.2.1/24 dev stray"
    )
    lab.hub.shell(link, h2.address)
    try:
        before = int(h2.shell(counter))
        with lab.hub.call(socket.socket, socket.AF_INET, socket.SOCK_DGRAM) as sender:
            sender.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
            for _ in range(200):
                sender.sendto(b".", ("192.0.2.255", 9))
        assert talk(twins[0].inside("web"), "shop")
        assert 0 < int(h2.shell(counter)) - before < 100
    finally:
        lab.hub.shell("ip link delete stray")


def test_wireguard_after_doing_as_the_doctor_says(twins, cluster, lab):
    shop, blog = (app.inside("web") for app in twins)
    assert "0 faults" in cluster.orlop("doctor").stderr and faults(cluster) == {}
    assert "vxlan, not encrypted" in cluster.orlop("node", "ls").stdout

    cluster.orlop("network", "set", "--mode", "wireguard")
    until(lambda: all(node.network.encrypted for node in ask(cluster, "nodes")), "WireGuard on all nodes")
    for host in lab.hosts:  # A stateful firewall lets in what looks like an answer to its own first packets.
        host.run(["conntrack", "--flush"])
    found = faults(cluster)
    for host in lab.hosts:
        for line in found[host.name, "firewall"].splitlines()[2:]:
            host.shell(line if host.name == "h1" else f"nft 'add rule inet firewall input {line}'")
    until(lambda: not faults(cluster), "the doctor to be content")

    assert talk(shop, "shop") and not shop.reached(*blog.look_up("tasks.db"), port=6379)
    # A container keeps the MTU that it started with, which is now too large for the tunnel.
    assert shop.shell("head -c 300000 /dev/zero | timeout 20 redis-cli -h db -x append big") == "300000"
    assert "latest handshake" in lab.hosts[0].shell("wg show orlop1")


def test_the_doctor_finds_a_closed_port_and_a_narrow_link(twins, cluster, lab):
    h3 = lab.hosts[2]
    lab.hub.shell("ip link set h2 mtu 1300")
    h3.shell(
        "nft 'add table ip closed { chain in { type filter hook input priority 5; ip protocol udp drop; }; }'"
    )
    try:
        result = cluster.orlop("doctor", "h1", check=False)
    finally:
        lab.hub.shell("ip link set h2 mtu 1500")
        h3.shell("nft delete table ip closed")
    assert result.returncode == 1
    assert "no answer through the tunnel from h3" in result.stdout
    assert re.search(r"ufw allow from 10.77.0.11 to any port \d+ proto udp", result.stdout)
    assert "only small packets get through to h2" in result.stdout


def test_leaving_removes_all_and_a_colliding_route_keeps_a_node_off(cluster, lab, web):
    h3, agent, service = lab.hosts[2], cluster.agents["h3"], {"image": web}
    App(cluster, "last").up({"web": {**service, "ports": ["8080:80"], **on_node("h3")}})

    def leave(*flags):
        return cluster.orlop("agent", "leave", "--dir", agent.directory, *flags, on=h3, check=False)

    def traces():
        kernel = h3.shell("ip -o link; ip route show table all; nft list ruleset; iptables -S; ss -lntup")
        commands = [" ".join(psutil.Process(pid).cmdline()) for pid in h3.pids()]
        helpers = [line for line in commands if re.search("forwarder|resolver|nft|wireguard", line)]
        engine = h3.docker("network", "ls") + h3.docker("ps", "-a")
        return (
            re.findall(r".*(?:orlop[-\d\s+\"]|:8080).*", f"{kernel}{engine}".replace('"orlop0" accept', ""))
            + helpers
        )

    assert "the agent is running" in leave().stderr
    agent.kill()
    assert "still has 1 task" in leave().stderr and traces()
    assert leave("--force").returncode == 0
    until(lambda: not traces(), "every trace to go")

    agent.flags += ["--name", "h4"]
    h3.shell("ip route add 10.40.0.0/16 dev eth0")
    before_joining = cluster.orlop("doctor", "--here", "--json", on=h3, check=False)
    verdicts = {
        check["subject"]: check["verdict"] for check in json.loads(before_joining.stdout)[0]["checks"]
    }
    assert verdicts == {"engine": "ok", "kernel": "ok", "routes": "fault", "firewall": "ok"}
    cluster.start_agents("h3")
    until(lambda: ask(cluster, "nodes")[-1].network.state == "off", "h4 to find that it cannot join")
    assert "h4 is off the cluster's network" in cluster.orlop("node", "ls").stderr
    assert re.search(r"^h4 +10\.\d+\.\d+\.0/24$", cluster.orlop("network", "show").stdout, re.MULTILINE)
    assert "--range" in faults(cluster, "h4")["h4", "network"]
    folder = cluster.project("again", json.dumps({"services": {"web": {**service, **on_node("h4")}}}))
    cluster.orlop("up", "--timeout", "1", cwd=folder, check=False)
    assert "collides with its route to 10.40.0.0/16" in str(ask(cluster, "why_service", "again", "web"))
    assert "orlop" not in h3.shell("ip -o link")

    h3.shell("ip route delete 10.40.0.0/16")
    (task,) = until(lambda: App(cluster, "again").tasks("web"), "the task to run after all")
    assert Inside(h3, task.id).get("web") == task.id
