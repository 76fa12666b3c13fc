nodes:
  - {name: small, count: 9, cpus: 8, memory: 32G, zones: [a, b, c]}
  - {name: gpu, count: 2, cpus: 16, memory: 64G, gpus: 4, zones: [a, b], labels: {model: T4}}
