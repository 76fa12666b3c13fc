"""What the OpenAPI document says that no handler does."""

INTRODUCTION = (
    "The HTTP API of an Orlop cluster. Any of its servers answers. A write returns once it is stored. "
    "Times are in seconds since 1970, `cpu` is in cores, and `memory` in bytes."
)

FAILURES = {
    400: ("Invalid", "The input is wrong, and repeating it will not help."),
    401: ("Unauthorized", "There is no token, or it is unknown or has expired."),
    403: ("Forbidden", "The token may not do this."),
    404: ("NotFound", "Something that the request names does not exist."),
    408: ("TimedOut", "The request's body, or a node's answer, did not come in time."),
    409: ("Conflict", "The cluster's state is against it."),
    422: ("CouldNotStart", "A node could not do its part."),
    429: ("Overloaded", "The caller has too much in hand. Try again after `Retry-After`."),
    500: ("Failed", "The server or a node met a fault."),
    503: ("Unavailable", "Something cannot be reached or written just now. Try again after `Retry-After`."),
}

# A name means the same on every route.
PARAMETERS = {
    "action": "What to do.",
    "address": "A server's HOST:PORT.",
    "after": "Only what follows this, which is from an earlier answer: a version, or an event's id.",
    "all": "Also jobs' earlier runs, and tasks left on lost nodes.",
    "app": "An app's name.",
    "channel": "The id that the errand came with.",
    "cursor": "From an earlier answer, to get only what has changed since.",
    "digest": "The SHA-256 of the content, in hexadecimal.",
    "driver": "The driver whose volume it is.",
    "follow": "Keep the stream open for what is still to come.",
    "force": "Do it although something is against it.",
    "framework": "A framework's id.",
    "hook": "A hook's name.",
    "kind": "Only events of these kinds.",
    "limit": "The most to list.",
    "no_keys": "Leave the cluster's keys out.",
    "node": "A node's name.",
    "pool": "A pool's name.",
    "service": "A service's name, within its app.",
    "session": "From the `Orlop-Session` header of the command's answer.",
    "since": "Only what is from this time on.",
    "sort": "`cpu`, or `memory`.",
    "tail": "How many of each task's latest lines to begin with.",
    "task": "A task's id.",
    "token": "A token's id, as listed.",
    "user": "A user's name.",
    "via": "`nodes` gives published ports on nodes, in place of tasks' own addresses.",
    "volume": "A volume's name.",
    "wait": "For how many seconds, up to 60, to wait for something new.",
}
