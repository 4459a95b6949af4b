"""stream.py send|receive ADDRESS MIB: one end of a plain stream of noise.

ADDRESS is HOST:PORT, or the path of a unix socket. The receiver checks every byte. The sender
prints the time from the receiver's greeting to its word that all has come.
"""

import json
import random
import socket
import sys
import time


def noise(size_mib: int) -> bytes:
    return random.Random(1).randbytes(1 << 20) * size_mib


def send(end: socket.socket, data: bytes) -> None:
    end.recv(1)
    start = time.monotonic()
    end.sendall(data)
    end.recv(1)
    took = time.monotonic() - start
    print(json.dumps({"verified": end.recv(1) == b"y", "total_ms": took * 1e3}))


def receive(end: socket.socket, data: bytes) -> None:
    space = bytearray(b"\1") * len(data)
    rest = memoryview(space)
    end.sendall(b".")
    while rest and (size := end.recv_into(rest)):
        rest = rest[size:]
    end.sendall(b".")
    end.sendall(b"y" if space == data else b"n")
    end.recv(1)


def main(role: str, place: str, size_mib: str) -> None:
    data = noise(int(size_mib))
    host, colon, port = place.partition(":")
    address: str | tuple[str, int] = (host, int(port)) if colon else place
    with socket.socket(socket.AF_INET if colon else socket.AF_UNIX) as end:
        if role == "send":
            end.connect(address)
            send(end, data)
        else:
            end.bind(address)
            end.listen()
            print("Listening", file=sys.stderr, flush=True)
            receive(end.accept()[0], data)


if __name__ == "__main__":
    main(*sys.argv[1:])
