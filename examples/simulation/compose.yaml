# Nothing is pulled or run by `orlop simulate`: only the replicas, reservations and rules matter.
name: shop
services:
  web:
    image: nginx:1.27
    depends_on: [api]
    deploy:
      replicas: 12
      resources: {reservations: {cpus: "1", memory: 1G}}
  api:
    image: example/api:1
    depends_on:
      db: {condition: service_healthy}
    deploy:
      replicas: 6
      resources: {reservations: {cpus: "2", memory: 6G}}
  db:
    image: postgres:17
    volumes: ["data:/var/lib/postgresql/data"]
    deploy:
      resources: {reservations: {cpus: "4", memory: 24G}}
  logs:
    image: fluent/fluent-bit:3.2
    deploy:
      mode: global
      resources: {reservations: {cpus: "0.1", memory: 128M}}
volumes:
  data:
