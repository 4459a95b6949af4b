"""What the tests of UCX, MPI and libfabric share."""

import re
from typing import NamedTuple

# UCX sets up an RC connection over UD.
UCX_TRANSPORTS = {"rc_verbs": "rc_verbs,ud_verbs:aux", "ud_verbs": "ud_verbs"}
UCX_PORT = 13337


class Totals(NamedTuple):
    processes: int
    queue_pairs: int
    operations: int
    bytes: int


def totals_of(process):
    """From the last line of a `verbena run` that has ended."""
    line = re.search(r"^verbena0: totals: (\d+) process(?:es)?, (\d+) queue pairs?, "
                     r"(\d+) operations?, (\d+) bytes?(?:, .*)?\n\Z", process.stderr, re.MULTILINE)
    assert line, process
    return Totals(*map(int, line.groups()))


def converse(start, command, port):
    """Runs a program as a server, and again with the server's address. Returns both ends."""
    server = start(*command)
    server.listens(port)
    try:
        client = start(*command, "127.0.0.1").exits()
    finally:
        print("The server:", server)
    return server.exits(), client
