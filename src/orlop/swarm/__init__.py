"""The autoscaler, run beside a Docker Swarm with no Orlop server.

settings    its file, in our words or, by way of `galaxy`, in Galaxy's
snapshot    a Swarm's nodes, services and tasks at one moment
manager     reading that, and changing nodes
books       what must outlast a restart
requests    Swarm's nodes and tasks in the placement engine's terms
picture     all of that as the planner takes it
tending     a machine's way from bought to joined, and from leaving to gone
purchasing  calls to the provider, made in the background
autoscaler  one turn of the loop
report      how things stand, and why
daemon      the loop, its log and its pid file
"""
