"""Fuzzes the Compose loader: any files give a deployment or a `ComposeError`.

    pip install atheris
    python fuzz/loader.py -max_total_time=120

An input is up to four files, parted by form feeds: compose.yaml, its override, other.yaml and .env.
"""

import json
import os
import random
import re
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris
import msgspec

with atheris.instrument_imports(include=["orlop"]):
    from orlop.compose import ComposeError, files, load_project, translate
    from orlop.model.errors import Invalid
    from orlop.model.spec import Deployment
    from orlop.model.validation import check_deployment

NAMES = ("compose.yaml", "compose.override.yaml", "other.yaml", ".env")
SAMPLE_FOLDER = Path(__file__).resolve().parents[1] / "tests/compose/every-key"
SAMPLE = (SAMPLE_FOLDER / "compose.yaml").read_bytes()
SERVICES, DEFINITIONS = re.split(rb"\n(?=networks:)", SAMPLE)
BLOCKS = re.findall(rb"(?m)^    \S.*\n(?:     .*\n)*", SERVICES)
BLOCKS += [b"    extends: db\n", b"    extends: {service: web, file: other.yaml}\n"]
# These pass their checks only beside other keys. Each value is a token of its own, so that it can be swapped.
GUEST = b"""\
    cpus: 2
    ports: ["8080:80"]
    volumes: [{type: volume, target: /data, x-orlop: {size: 1G}}]
    x-orlop:
      driver: vm
      vm:
        image: base.yaml
        kernel:
          source: https://images.invalid/vmlinuz
          checksum: "sha256:%s"
        initrd: ./password.txt
        cmdline: quiet
        disk_size: 2G
        user_data: boot
""" % (b"1" * 64)
USER_DATA = b"configs:\n  boot:\n    content: |\n      #cloud-config\n      packages: [a, b]\n"
AUTOSCALED = b"""\
    deploy:
      replicas: 2
      resources: {reservations: {cpus: "0.5", memory: 64M}}
    x-orlop:
      autoscale:
        min: 2
        max: 8
        cpu: 70%
        memory: 80%
        window: 2m
"""
INCLUDES = (b"", b"", b"include: [other.yaml]\n", b"include: [{path: [other.yaml], env_file: .env}]\n")
TOKEN = re.compile(rb'"[^"\n]*"|\[[^][\n]*\]|\{[^{}\n]*\}|[^\s,:[\]{}]+')
ODD = b"""~ "" [] {} [~] [[]] [{}] -1 0 1.5 .inf .nan 1e99 true 2024-01-01 !reset !override *a <<
    ${A} ${A:?} $$ "${" "\\0" "\\ud800" web db other.yaml .env compose.yaml service:web 99999999999999999999
    &a\t{} !reset\t[] !override\t{}"""
WORDS = [*TOKEN.findall(SAMPLE), *re.split(rb"[ \n]+", ODD) * 40]

read_anywhere = files.read_bytes


def read_in_project(path, limit):
    """A fuzzed path may name any file or device on this machine."""
    if not Path(os.path.normpath(path)).is_relative_to(Path.cwd()):
        raise Invalid("lies outside the project")
    return read_anywhere(path, limit)


def service(name, chance):
    return b"  %s:\n    image: x\n" % name + b"".join(chance.sample(BLOCKS, chance.randrange(4)))


def fresh_project(chance):
    if chance.random() < 0.4:
        keys = chance.choice((GUEST + USER_DATA, AUTOSCALED))
        override = b"services:\n" + service(b"web", chance) if chance.random() < 0.5 else b""
        return b"services:\n  web:\n    image: x\n" + keys + b"\f" + override
    main = chance.choice(INCLUDES) + b"services:\n" + service(b"web", chance) + service(b"db", chance)
    main += b"  migrate: {image: x}\n" + (DEFINITIONS if chance.random() < 0.3 else b"")
    override, other = (b"services:\n" + service(b"web", chance) for _ in range(2))
    return b"\f".join((main, override, other, b"A='b'\n"))


def mutate(data, max_size, seed):
    """Most random bytes are not YAML, so most changes swap whole tokens."""
    chance = random.Random(seed)
    tokens = list(TOKEN.finditer(data))
    roll = chance.random()
    if roll < 0.1 or not tokens:
        data = fresh_project(chance)
    elif roll < 0.7:
        token = chance.choice(tokens)
        data = data[: token.start()] + chance.choice(WORDS) + data[token.end() :]
    else:
        data = atheris.Mutate(data, max_size)
    return data[:max_size]


def check(data):
    for name, text in zip(NAMES, (data + b"\f" * len(NAMES)).split(b"\f"), strict=False):
        Path(name).write_bytes(text)
    with suppress(ComposeError):
        project = load_project(environ={"HOME": "/home/someone"}, name="app")
        json.dumps(project.config(), allow_nan=False)
        project.to_yaml().encode()
        deployment = translate(project, local=len(data) % 2 == 0).deployment
        assert msgspec.json.decode(msgspec.json.encode(deployment), type=Deployment) == deployment
        with suppress(Invalid):
            check_deployment(deployment)


if __name__ == "__main__":
    files.read_bytes = read_in_project
    flags = [f"-artifact_prefix={Path.cwd()}/", "-len_control=0"]
    flags += [os.path.abspath(word) if os.path.exists(word) else word for word in sys.argv[1:]]
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(shutil.copytree(SAMPLE_FOLDER, Path(folder, "app")))
        atheris.Setup([sys.argv[0], *flags], check, custom_mutator=mutate)
        atheris.Fuzz()
