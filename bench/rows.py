"""What is compared with what. A new comparison is one more entry in a table."""

import os
import shlex

from bench.contenders import VERBENA, Contender
from bench.messaging import LARGE, PAGE, SMALL, Bare, Mpi, Perftest, PerftestToKernel, Ucx
from bench.migrations import BareMove, Demo, DirtyPages, Growth, Qemu, Relayed, Scaled
from bench.network import FAR_MIB, File, Mover, Network, PlainTcp, SlowQemu, Tunnelled
from bench.row import Row, Setting

IDLE = ("--dirty-set=0",)
BUSY = ("--dirty-set=256M", "--dirty-rate=1T")
BUSY_GUEST = ("--workload=dirty", "--working-set=256")
CHANNELS = ("--mode=multifd", f"--channels={min(max(len(os.sched_getaffinity(0)), 2), 8)}")
ON_DEVICE = f"--wrap={shlex.quote(str(VERBENA))} run --"
RESTORING = (ON_DEVICE, f"--verbena={shlex.quote(str(VERBENA))}")

PRECOPY = Demo("Verbena", IDLE)
PRECOPY_TCP = Demo("Verbena, --link tcp", (*IDLE, "--link=tcp"))
PRECOPY_RINGS = Demo("Verbena, no direct copy", IDLE, "process_vm_readv,process_vm_writev")
POSTCOPY = Demo("Verbena, postcopy", ("--mode=postcopy", *BUSY))
AUTO = Demo("Verbena, auto", BUSY)
RESTORE = Qemu("Verbena, send --qemu", "rdma", RESTORING, tool="qemu-round-trip")
VERIFIED = Demo("Verbena, --verify", (*IDLE, "--verify"))
COPY = BareMove("bare copy", "copy")
MULTIFD = (Qemu("QEMU 10 multifd, unix", "unix", CHANNELS),
           Qemu("QEMU 10 multifd, TCP", "tcp", CHANNELS))
QEMU_POSTCOPY = Qemu("QEMU 10 postcopy, unix", "unix", ("--mode=postcopy", *BUSY_GUEST))
QEMU_PREEMPT = Qemu("QEMU 10 postcopy-preempt, unix", "unix",
                    ("--mode=postcopy", "--preempt", "--time-requests", *BUSY_GUEST))
TUNNEL = Relayed("Verbena, tunnel with a key, TCP", "verbena", CHANNELS)
QEMU_RDMA = Qemu("QEMU 10 rdma:", "rdma", (ON_DEVICE,))
QEMU_PIN_ALL = Qemu("QEMU 10 rdma:, pin-all", "rdma", (ON_DEVICE, "--pin-all"))

ENGINE = {
    "precopy": Row("idle memory, one host", PRECOPY, MULTIFD, 3.3, limit=COPY, near_limit=0.95),
    "precopy-tcp": Row("the same over TCP", PRECOPY_TCP, MULTIFD[1:], 1.5,
                       limit=BareMove("bare TCP", "tcp"), near_limit=0.9),
    "precopy-no-copy": Row("one host, with the direct copy forbidden", PRECOPY_RINGS, MULTIFD, 1.5),
    "precopy-no-copy-or-tcp": Row("that against --link tcp", PRECOPY_RINGS, (PRECOPY_TCP,), 1),
    "postcopy": Row("postcopy, 256 MiB rewritten flat out", POSTCOPY, (QEMU_POSTCOPY,), 5,
                    limit=COPY),
    "pause-precopy": Row(
        "the pause of precopy with 100 MiB/s dirtied, in 19 of 20 runs",
        Demo("Verbena, 5 ms", ("--mode=precopy", "--dirty-rate=100M", "--max-downtime=5ms")),
        (Setting("--max-downtime", "downtime_ms", 5),), 1, "downtime_ms", must_hold_in=(19, 20)),
    "pause-auto": Row(
        "the pause of auto, 256 MiB rewritten flat out, against precopy", AUTO,
        (Qemu("QEMU 10 multifd, busy, unix", "unix", (*CHANNELS, *BUSY_GUEST)),), 4,
        "downtime_ms"),
    "pause-auto-or-postcopy": Row("that against postcopy", AUTO, (QEMU_POSTCOPY,), 1,
                                  "downtime_ms"),
    "fault": Row("the median wait of a faulting thread, against a request's", POSTCOPY,
                 (QEMU_PREEMPT,), 1, "fault_p50_us"),
    "fault-tail": Row("its 99th percentile, against that median", POSTCOPY, (POSTCOPY,), 0.1,
                      "fault_p99_us", "fault_p50_us"),
    "encrypted": Row("precopy with a key, against TLS",
                     Demo("Verbena, encrypted", IDLE, has_key=True),
                     (Qemu("QEMU 10 multifd, TLS, unix", "unix", (*CHANNELS, "--tls")),), 3),
    "growth": Row("the time for 8 GiB over that for 800 MiB", Growth("Verbena, growth", PRECOPY),
                  (Growth("bare copy, growth", COPY),), 1, "growth"),
    "sparse": Row("1 GiB in use in a mapping of 1 TiB, against that 1 GiB alone",
                  Scaled("Verbena, 1 GiB of 1 TiB", Demo("", (*IDLE, "--mapping=1T")), 0.5),
                  (Scaled("Verbena, 1 GiB", PRECOPY, 0.5),), 0.5),
    "cost-cpu": Row("CPU time of both ends in precopy", PRECOPY, MULTIFD, metric="cpu_s_per_gib"),
    "cost-memory": Row("peak memory beside the workload's, emulator and all", PRECOPY, MULTIFD,
                       metric="extra_mib"),
    "cost-verify": Row("precopy with --verify, against without", VERIFIED, (PRECOPY,)),
    "cost-verify-pause": Row("the pause of each", VERIFIED, (PRECOPY,), metric="downtime_ms"),
    "cost-scattered": Row("a dirty page: one in 16, against neighbours",
                          DirtyPages("Verbena, scattered", 16), (DirtyPages("Verbena, dense", 1),),
                          metric="page_ns"),
    "cost-pinning": Row("pinning and unpinning 4 MiB, against copying it",
                        Bare("bare pinning", "pin", 4 * LARGE),
                        (Bare("bare read, 4 MiB", "read", 4 * LARGE),), metric="latency_us"),
}

QEMU = {
    "tunnel": Row("multifd through the encrypted tunnel, against multifd with TLS", TUNNEL,
                  (Qemu("QEMU 10 multifd, TLS, TCP", "tcp", (*CHANNELS, "--tls")),), 1.4),
    "tunnel-or-socat": Row("that against two relays that do not encrypt", TUNNEL,
                           (Relayed("two socat relays", "socat", CHANNELS),)),
    "stock-qemu": Row("QEMU's rdma: on the device, against the same QEMU on a socket", QEMU_RDMA,
                      (Qemu("QEMU 10 one channel, unix", "unix", ()),), 1.5),
    "stock-qemu-or-multifd": Row("the same with pin-all, against multifd", QEMU_PIN_ALL, MULTIFD,
                                 2),
    "restore": Row("a saved guest into QEMU, with indexing, against QEMU's own source", RESTORE,
                   (QEMU_RDMA, QEMU_PIN_ALL), 1),
    "restore-lazy": Row(
        "from the start of that command until the guest runs, by postcopy and without",
        Qemu("Verbena, send --qemu, postcopy", "rdma", (*RESTORING, "--restore=postcopy"),
             tool="qemu-round-trip"), (RESTORE,), metric="downtime_ms"),
}


def device_rows(verb: str) -> dict[str, Row]:
    call = "write" if verb == "write" else "read"
    bandwidth, latency = f"{verb}_gb_s", f"{verb}_us"
    local, tcp = (Perftest(f"ib_{verb}{name}", (f"{verb}_bw", f"{verb}_lat"), link)
                  for name, link in [("", "auto"), (", TCP", "tcp")])
    every_tool = tuple(f"{each}_{what}" for each in VERBS for what in ["bw", "lat"])
    guests, soft_roce = (Perftest(f"{name} in a guest", every_tool, link, is_in_guest=True)
                         for name, link in [("Verbena", "auto"), ("Soft-RoCE", None)])
    copy, socket = Bare(f"bare {call}, 1 MiB", call, LARGE), Bare("bare socket", "stream", LARGE)
    rows = {
        f"bandwidth-{verb}": Row("1 MiB, against the bare copy", local, (copy,), 0.85, bandwidth,
                                 "gb_s"),
        f"bandwidth-{verb}-or-ucx": Row("that against UCX", local,
                                        (Ucx("UCX tag_bw", LARGE, 4000),), 1, bandwidth, "gb_s"),
        f"latency-{verb}": Row("8 bytes, against one bare call", local,
                               (Bare(f"bare {call}, 8 bytes", call, SMALL),), 1 / 1.5, latency,
                               "latency_us"),
        f"tcp-bandwidth-{verb}": Row("1 MiB, against a bare socket", tcp, (socket,), 0.85,
                                     bandwidth, "gb_s"),
        f"soft-roce-bandwidth-{verb}": Row("1 MiB, in an emulated guest", guests, (soft_roce,), 5,
                                           bandwidth),
        f"soft-roce-latency-{verb}": Row("8 bytes, in an emulated guest", guests, (soft_roce,), 5,
                                         latency),
    }
    if verb == "send":
        rows["latency-send"] = Row("8 bytes, against UCX", local,
                                   (Ucx("UCX tag_lat", SMALL, 500_000, "tag_lat"),), 0.5, latency,
                                   "latency_us")
        rows["tcp-latency-send"] = Row("8 bytes, against a polled socket", tcp,
                                       (Bare("polled socket", "ping", SMALL),), 1 / 1.5, latency,
                                       "latency_us")
    return rows


VERBS = ["write", "read", "send"]
DEVICE = dict(sorted(row for verb in VERBS for row in device_rows(verb).items()))
ROCE = {
    "roce-bandwidth-write": Row("1 MiB, against bare UDP sockets with the same packets and batches",
                                Perftest("ib_write, RoCE", ("write_bw",), "roce"),
                                (Bare("bare UDP", "udp-stream", LARGE),), 0.7, "write_gb_s",
                                "gb_s"),
    "roce-latency-send": Row("8 bytes, against a polled UDP socket",
                             Perftest("ib_send, RoCE", ("send_lat",), "roce"),
                             (Bare("polled UDP socket", "udp-ping", SMALL),), 0.5, "send_us",
                             "latency_us"),
    "roce-to-kernel": Row("1 MiB WRITEs to Soft-RoCE in an emulated guest, against its own",
                          PerftestToKernel("Verbena to Soft-RoCE"),
                          (Perftest("Soft-RoCE to itself", ("write_bw",), None, is_in_guest=True),),
                          metric="write_gb_s"),
}


def rate_row(verb: str, size: int, link: str, goal: float) -> Row:
    place, transports = ("", "sm,self") if link == "auto" else (", TCP", "tcp")
    count = 1_000_000 if link == "auto" else 200_000
    return Row(f"{size} bytes, in millions a second, against UCX",
               Perftest(f"ib_{verb}_bw, {size} bytes{place}", (f"{verb}_bw",), link, size=size,
                        count=2 * count),
               (Ucx(f"UCX tag_bw, {size} bytes{place}", size, count, transports=transports),), goal,
               f"{verb}_million_s", "million_s")


MPI = Mpi("Open MPI on the device", True), (Mpi("Open MPI on UCX's shared memory", False),)
SHORT = {
    "rate-send": rate_row("send", SMALL, "auto", 0.5),
    "rate-write": rate_row("write", SMALL, "auto", 0.25),
    "rate-send-page": rate_row("send", PAGE, "auto", 1),
    "tcp-rate-send": rate_row("send", SMALL, "tcp", 3),
    "tcp-rate-write-page": rate_row("write", PAGE, "tcp", 2),
    "tcp-latency-write": Row("8 bytes, against UCX",
                             Perftest("ib_write_lat, TCP", ("write_lat",), "tcp"),
                             (Ucx("UCX tag_lat, TCP", SMALL, 50_000, "tag_lat", "tcp"),), 0.4,
                             "write_us", "latency_us"),
    "latency-atomic": Row("a fetch-and-add, against 5 µs",
                          Perftest("ib_atomic_lat", ("atomic_lat",)),
                          (Setting("5 µs", "atomic_us", 5),), 1, "atomic_us"),
    "mpi-ping-pong": Row("8 bytes, one way", *MPI, metric="latency_us"),
    "mpi-allreduce": Row("8 bytes, on two ranks", *MPI, metric="allreduce_us"),
}


def far_rows(delay: int) -> dict[str, Row]:
    network, where = Network(delay), f", {delay} ms"
    ours: dict[str, Contender] = {
        "precopy": Mover("Verbena, encrypted" + where, network, "key"),
        "postcopy": Mover("Verbena, postcopy" + where, network, "key postcopy"),
        "file": File("Verbena, a file" + where, network),
        "tunnel": Tunnelled("Verbena, tunnel" + where, network)}
    return {f"far-{work}-{delay}": Row(f"{FAR_MIB} MiB with a key and a round trip of {delay} ms",
                                       contender, (PlainTcp("plain TCP" + where, network),), 0.9)
            for work, contender in ours.items()}


def compression_row(work: str, name: str, network: Network, words: str, size_mib: int | None,
                    goal: float) -> Row:
    return Row(work, Mover(f"{name}, --compress", network, f"{words} compress", size_mib),
               (Mover(name, network, words, size_mib),), goal)


SLOW, LOCAL = Network(is_slow=True), Network(link="auto")
NETWORK = far_rows(1) | far_rows(10) | far_rows(50) | {
    "far-pause": Row("a nearly idle workload's pause, against two round trips of 10 ms",
                     Mover("Verbena, writing, 10 ms", Network(10), "key writing", 64),
                     (Setting("two round trips", "downtime_ms", 20),), 0.85, "downtime_ms"),
    "far-fault": Row("an encrypted page fault, against one round trip of 10 ms",
                     Mover("Verbena, faults, 10 ms", Network(10), "key postcopy faults", 64),
                     (Setting("one round trip", "fault_ms", 10),), 0.85, "fault_ms"),
    "state": Row("1 GiB of state, against as much memory",
                 Mover("Verbena, state", LOCAL, "state", 1024),
                 (Mover("Verbena, memory", LOCAL, "", 1024),), 0.9),
    "compress": compression_row("a Linux guest's memory at 1 Gbit/s", "a guest, 1 Gbit/s", SLOW,
                                "key",
                                None, 1.8),
    "compress-noise": compression_row("noise at 1 Gbit/s", "noise, 1 Gbit/s", SLOW, "key", FAR_MIB,
                                      0.95),
    "compress-fast": compression_row("that guest's memory on loopback's TCP", "a guest, loopback",
                                     Network(), "", None, 0.95),
    "compress-tunnel": Row("that guest by multifd at 1 Gbit/s, against QEMU's own zstd and TLS",
                           SlowQemu("Verbena, tunnel --compress", True),
                           (SlowQemu("QEMU 10 multifd, zstd, TLS", False),), 1),
}
ROWS = ENGINE | QEMU | NETWORK | DEVICE | SHORT | ROCE
