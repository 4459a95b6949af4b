"""Stands on the software device's TCP link, to break it and to look at what passes.

usage: relay.py PORT TO_HOST TO_PORT SEED LONGEST_LIFE MARKER

It resets each connection after a random number of bytes, up to LONGEST_LIFE; 0 means never. It says
on standard error when it does, and when MARKER passes.
"""

import contextlib
import random
import socket
import struct
import sys
import threading


def say(text):
    sys.stderr.write(f"{text}\n")


def relay(caller, to, life, marker):
    def pump(source, sink):
        nonlocal life
        tail = b""
        with contextlib.suppress(OSError):
            while life > 0 and (data := source.recv(min(life, 1 << 16))):
                life -= len(data)
                if marker in tail + data:
                    say("the marker passed")
                tail = data[-len(marker):]
                sink.sendall(data)
            if life > 0:
                return sink.shutdown(socket.SHUT_WR)
        for end in source, sink:
            with contextlib.suppress(OSError):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                end.shutdown(socket.SHUT_RD)  # Wakes the other direction.

    with caller, contextlib.suppress(OSError), socket.create_connection(to) as callee:
        for end in caller, callee:
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        back = threading.Thread(target=pump, args=(callee, caller))
        back.start()
        pump(caller, callee)
        back.join()
    if life <= 0:
        say("cut")


def main(port, host, to_port, seed, longest_life, marker):
    chance, longest = random.Random(seed), int(longest_life)
    listener = socket.create_server(("127.0.0.1", int(port)), backlog=1024)
    say("listening")
    while True:
        caller, _ = listener.accept()
        # A third die while the ends are still getting acquainted.
        life = chance.randint(1, chance.choice([2000, longest, longest])) if longest else 1 << 62
        threading.Thread(target=relay, args=(caller, (host, int(to_port)), life, marker.encode()),
                         daemon=True).start()


if __name__ == "__main__":
    main(*sys.argv[1:])
