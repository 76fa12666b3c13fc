# A Debian guest that serves its disk over HTTP, and a container that calls it by name.
#
# First save Debian's "genericcloud" qcow2 image for amd64 (cloud.debian.org) here, as debian.qcow2.
services:
  files:
    cpus: 1
    mem_limit: 1G
    volumes: ["files:/srv/files"]
    ports: ["8080:80"]
    x-orlop:
      driver: vm
      healthcheck: {http: /, start_period: 5m}
      vm:
        image: ./debian.qcow2
        disk_size: 10G
        user_data: cloud

  reader:
    image: busybox
    command: ["sh", "-c", "while sleep 5; do wget -qO- http://files/boots; done"]
    init: true
    depends_on:
      files: {condition: service_healthy}

configs:
  cloud:
    file: ./user-data.yaml

volumes:
  files:
    x-orlop: {size: 1G}
