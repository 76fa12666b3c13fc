"""A node's part in the cluster's network. docs/networking.md follows a packet through it.

pure    picture   what the server has said, and what follows from that with the node's own tasks
        rules     the nftables table, as data      ruleset   the changes that lead to such a table
        zone      the names that each task may look up, and the answers
I/O     network   keeps all the rest up to date    joining   what a node must have
        kernel    applies a view, by way of firewall, guard, plugs, tunnel, guests and naming
        resolver  the DNS server, a process of its own      checks    `orlop doctor`
"""
