"""The store of a cluster with several servers."""

from orlop.store.zookeeper.location import Location, parse_location
from orlop.store.zookeeper.store import ZooKeeperStore

__all__ = ["Location", "ZooKeeperStore", "parse_location"]
