"""The endpoint at which a server answers Mesos frameworks as their master."""
