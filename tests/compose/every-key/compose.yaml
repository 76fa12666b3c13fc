# Every key that can be deployed, each set so that it makes a difference. Not a working application.
name: every-key
version: "3.9"

services:
  web:
    annotations: [note=1]
    attach: false
    blkio_config:
      weight: 300
      weight_device: [{path: /dev/sda, weight: 400}]
      device_read_bps: [{path: /dev/sda, rate: 12mb}]
      device_write_bps: [{path: /dev/sda, rate: 1024k}]
      device_read_iops: [{path: /dev/sda, rate: 120}]
      device_write_iops: [{path: /dev/sda, rate: 30}]
    build:
      additional_contexts: [site=./site, base=docker-image://alpine]
      args: [VERSION=1, HOME, UNSET]
      cache_from: [web:old]
      cache_to: ["type=inline"]
      context: ./app
      dockerfile: ../Dockerfile.web
      entitlements: [network.host]
      extra_hosts: {mirror: 10.0.0.9}
      isolation: default
      labels: [built]
      network: host
      no_cache: true
      no_cache_filter: assets
      platforms: [linux/amd64, linux/arm64]
      privileged: true
      provenance: mode=max
      pull: true
      sbom: true
      secrets: [{source: password, target: token, uid: "1", gid: "1", mode: 0400}]
      shm_size: 1g
      ssh: [default]
      tags: [web:1]
      target: release
      ulimits: {nofile: 1024}
    cap_add: [NET_ADMIN]
    cap_drop: [ALL]
    cgroup: private
    cgroup_parent: parent
    command: serve --title "My shop" a\ b
    configs:
      - settings
      - {source: greeting, target: etc/greeting, uid: "1", gid: "2", mode: 0440}
      - {source: page}
    container_name: front
    cpu_count: 2
    cpu_percent: 50
    cpu_period: 100000
    cpu_quota: 50000
    cpu_rt_period: 1400
    cpu_rt_runtime: 400
    cpu_shares: "512"
    cpus: 0.1
    cpuset: 0-1
    credential_spec: {file: a.json, config: b, registry: c}
    depends_on:
      db: {condition: service_healthy, restart: true}
      migrate: {condition: service_completed_successfully, required: false}
    develop:
      watch:
        - {path: ./app, action: rebuild, ignore: "*.md", include: [src]}
        - {path: ./site, action: sync+exec, target: /site, initial_sync: true, exec: {command: reload now}}
    device_cgroup_rules: ["c 1:3 mr"]
    devices: [/dev/fuse, "/dev/sda:/dev/xvda:r", {source: /dev/a, target: /dev/b, permissions: rw}]
    dns: 1.1.1.1
    dns_opt: [use-vc]
    dns_search: [example.test]
    domainname: example.test
    entrypoint: [/init]
    env_file: [web.env, {path: absent.env, required: false}, {path: raw.env, format: raw}]
    environment: {VERSION: 1.10, DEBUG: True, HOME: , UNSET: , PRICE: $$5, SLOT: "{{.Task.Slot}}"}
    expose: [80, 90-91/udp]
    external_links: ["legacy:old"]
    extra_hosts: ["b:10.0.0.1", "a=::1", "c=[::2]"]
    gpus: [{driver: other, count: 2, capabilities: [compute], options: {mode: a}}, {device_ids: ["1"]}]
    group_add: [44, video]
    healthcheck:
      test: curl -f localhost
      interval: 90s
      timeout: 1.5s
      retries: "5"
      start_period: 1d
      start_interval: 500ms
    hostname: front
    image: shop/web
    init: true
    ipc: shareable
    isolation: default
    label_file: web.labels
    labels: [tier=front, bare]
    links: ["db:database"]
    logging: {driver: json-file, options: {max-size: 10m, max-file: 3}}
    mac_address: 02:42:ac:11:00:02
    mem_limit: 1.5g
    mem_reservation: 512M
    mem_swappiness: 10
    memswap_limit: -1
    models: {llm: {endpoint_var: URL, model_var: MODEL}}
    networks:
      back:
      front:
        aliases: [www]
        driver_opts: {a: 1}
        gw_priority: 1
        interface_name: eth7
        ipv4_address: 10.9.0.5
        ipv6_address: fd00::5
        link_local_ips: [169.254.0.5]
        mac_address: 02:42:ac:11:00:03
        priority: 10
    oom_kill_disable: true
    oom_score_adj: -500
    pid: host
    pids_limit: 100
    platform: linux/amd64
    ports:
      - 3000
      - 2200:22
      - 8000-8001:80-81
      - 9000-9010:90
      - 127.0.0.1::70
      - "[::1]:5353:53/UDP"
      - {name: admin, app_protocol: http, target: "82", published: 8082, host_ip: 127.0.0.1, mode: host, protocol: udp}
    post_start: [{command: warm up, user: root, privileged: true, working_dir: /tmp, environment: [A=1]}]
    pre_start: [{command: prepare, image: tools, per_replica: true, user: root, privileged: true, working_dir: /, environment: [A=1]}]
    pre_stop: [{command: [drain], user: root, privileged: true, working_dir: /tmp, environment: {A: 1}}]
    privileged: true
    pull_policy: always
    pull_refresh_after: 1h
    read_only: true
    restart: on-failure:5
    runtime: runc
    secrets: [password, {source: home, target: home.txt, uid: "1", gid: "2", mode: "400"}]
    security_opt: ["no-new-privileges:true", "seccomp=seccomp.json"]
    shm_size: 64m
    stdin_open: true
    stop_grace_period: 1m30s
    stop_signal: SIGUSR1
    storage_opt: {size: 20G}
    sysctls: [net.core.somaxconn=1024]
    tmpfs: [/run, "/tmp:size=1m"]
    tty: true
    ulimits: {nproc: 65535, core: 0, nofile: {soft: 1024, hard: 2048}}
    use_api_socket: true
    user: 1000:1000
    userns_mode: host
    uts: host
    volumes:
      - /anonymous
      - data:/data/:ro,nocopy
      - ./site:/site:z,rshared
      - ~/notes:/notes
      - {type: bind, source: /srv, target: /srv, read_only: true, consistency: cached, x-orlop: {shared: true}}
      - {type: bind, source: /mnt, target: /mnt, bind: {propagation: slave, selinux: Z, recursive: readonly, create_host_path: true}}
      - {type: volume, source: media, target: /media, volume: {nocopy: true, subpath: web, labels: [a=b]}}
      - {type: volume, source: old, target: /old, image: {subpath: a}}
      - {type: tmpfs, target: /scratch, tmpfs: {size: 1m, mode: 01777}}
    working_dir: /app

  db:
    image: postgres
    networks: [back, outside]
    deploy:
      endpoint_mode: dnsrr
      labels: [tier=data]
      mode: replicated-job
      replicas: 3
      placement:
        constraints: [node.role == worker]
        preferences: [{spread: node.labels.zone}]
        max_replicas_per_node: 1
      resources:
        limits: {cpus: "2", memory: 1G, pids: 50}
        reservations:
          cpus: 0.5
          memory: 256M
          generic_resources: [{discrete_resource_spec: {kind: ssd, value: 2}}]
          devices:
            - {capabilities: [gpu, utility], driver: nvidia, count: 2}
            - {capabilities: [tpu], driver: other, device_ids: ["0"], options: [a=b]}
      restart_policy: {condition: "no", delay: 5s, max_attempts: 2, window: 2m}
      update_config: {parallelism: 2, delay: 10s, monitor: 1m, failure_action: rollback, max_failure_ratio: 0.3, order: start-first}
      rollback_config: {parallelism: 0, delay: 1s, monitor: 5s, failure_action: continue, max_failure_ratio: 0.1, order: stop-first}
      x-orlop: {max_concurrent: 2}

  migrate:
    build: {dockerfile_inline: FROM scratch}
    healthcheck: {disable: true}
    network_mode: service:db
    profiles: ["", tools]
    scale: 2
    volumes_from: ["db:ro", "container:legacy"]

  report:
    command: [./report]
    image: unused
    ports: [80]
    x-orlop:
      driver: process
      strategy: pack
      pools: batch
      nodes: [a, b]
      target: a
      target_fallback: true
      constraints: [node.labels.cores >= 8]
      spread: [zone, rack]
      affinity: db
      anti_affinity: [web, other/cache]
      priority: 5
      preemptible: false
      gang: true
      never_twice: true
      resources: {gpu: 0.25, memory: 1G, slots: 2}
      healthcheck: {http: /ok, port: 81, interval: 2s, timeout: 1s, retries: 2, start_period: 3s, start_interval: 1s}
      schedule: {cron: "@daily", time_zone: Europe/Paris, overlap: queue}
      time_limit: 1h

  probed:
    extends: {service: base, file: base.yaml}
    x-orlop: {healthcheck: {tcp: 6379}}

  elastic:
    image: web
    deploy: {resources: {reservations: {cpus: "0.5", memory: 64M}}}
    x-orlop: {autoscale: {min: 2, max: 8, cpu: 70%, memory: 80%, window: 2m}}

  guest:
    image: unused
    x-orlop:
      driver: vm
      vm:
        image: {source: "https://images.invalid/disk.qcow2", checksum: "sha256:1111111111111111111111111111111111111111111111111111111111111111"}
        kernel: {source: "https://images.invalid/vmlinuz", checksum: "sha256:2222222222222222222222222222222222222222222222222222222222222222"}
        initrd: {source: "https://images.invalid/initrd", checksum: "sha256:3333333333333333333333333333333333333333333333333333333333333333"}
        cmdline: quiet
        disk_size: 2G

networks:
  front:
    name: public
    driver: bridge
    driver_opts: {com.docker.network.driver.mtu: 1400}
    enable_ipv4: false
    enable_ipv6: true
    labels: [a=b]
    ipam:
      driver: other
      options: {a: b}
      config: [{subnet: 10.9.0.0/24, gateway: 10.9.0.1, ip_range: 10.9.0.0/25, aux_addresses: {a: 10.9.0.2}}]
  back: {internal: true, attachable: true}
  outside: {external: true}
  unused:

volumes:
  data: {driver: local, labels: [a=b], x-orlop: {shared: true}}
  media: {name: media, driver_opts: {type: nfs, o: addr=10.0.0.2, device: ":/media"}}
  old: {external: true}

configs:
  settings: {content: "debug=${DEBUG:-no}", name: settings, labels: [a=b], template_driver: golang}
  greeting: {environment: HOME}
  page: {file: site/index.html}

secrets:
  password: {file: ./password.txt, name: password, labels: [a=b], driver_opts: {a: b}, template_driver: golang}
  home: {environment: HOME}

models:
  llm: {model: ai/small, name: small, context_size: 1024, runtime_flags: [--verbose]}

x-notes: {price: $$5, since: 2024-01-01}
