# Two plain processes, so it needs neither Docker nor root. With `image:` in place of `driver: process`, they
# would be containers.
name: hello
services:
  web:
    command: ["python3", "hello.py"]
    ports: ["8000"] # With no published port, each replica gets a free one, and is told which in PORT.
    deploy:
      replicas: 2
      resources:
        reservations: { cpus: "0.1", memory: 32M }
    x-orlop:
      driver: process
      healthcheck: { http: / }
