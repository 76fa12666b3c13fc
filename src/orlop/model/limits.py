"""The stated limits. Input past one is refused before any work is done on it."""

MAX_FILE_BYTES = 4 * 2**20
MAX_YAML_NODES = 1_000_000
MAX_NESTING = 100
MAX_SERVICES = 1_000
MAX_REPLICAS = 100_000
MAX_CONTENT_BYTES = 2**20
MAX_SHIPPED_BYTES = 100 * 2**20
MAX_BLOB_BYTES = 16 * 2**30
MAX_REQUEST_BYTES = 64 * 2**20
