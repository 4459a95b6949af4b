"""The RoCE link between Verbena ends, as independent decoders see it and on a bad wire."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import BUILD, UNPRIVILEGED
from harness.process import output_of

# These would fill a capture with gigabytes that all look alike, or with what a grandchild sends.
BULK = ("Send.Streams*:Send.ManyLong*:OneSided.OfTens*:Scale.*:Processes.APeerThatIsBusy*:"
        "Processes.TheLastByte*:Processes.AStopped*:Processes.NoWrite*:Traffic.*")
# tshark would take some of the tests' payloads for these, and then find them malformed.
GUESSED = ("fcoib infiniband.eoib infiniband_sdp iser lnet nvme-rdma rpcordma smb_direct "
           "smc").split()
COMPARE_ICRCS = """
import sys
from scapy.all import IP, PcapReader, raw
from scapy.contrib.roce import BTH
compared = 0
for packet in PcapReader(sys.argv[1]):
    if IP in packet:  # scapy has no ICRC for IPv6.
        sent = raw(packet)
        packet[BTH].icrc = None
        assert raw(packet) == sent, packet
        compared += 1
print(compared)
"""
RUNS = 1000


def test_roce_capture_of_the_conformance_tests(start, run, new_host, folder, note):
    capture = folder / "all.pcap"
    start(*new_host().prefix, *run, "--link=roce", f"--pcap={capture}", "--",
          BUILD / "tests" / "conformance_tests", "--roce-link",
          f"--gtest_filter=-{BULK}").exits(patience=600)
    tshark = ["tshark", "-r", capture, *(f"--disable-protocol={it}" for it in GUESSED),
              "--disable-heuristic=eth_over_ib",
              "-o", "ip.check_checksum:TRUE", "-o", "udp.check_checksum:TRUE"]
    faulty = "_ws.malformed || _ws.expert.severity >= warning || !infiniband.bth"
    assert not output_of(*tshark, "-Y", faulty)
    opcodes = set(output_of(*tshark, "-T", "fields", "-e", "infiniband.bth.opcode").split())
    compared = int(output_of(sys.executable, "-c", COMPARE_ICRCS, capture))
    assert len(opcodes) > 30 and compared > 5000
    note(f"{len(opcodes)} opcodes; scapy agrees on {compared} ICRCs")


@pytest.mark.parametrize("quarter", range(4))
def test_roce_delivers_once_and_in_order(start, run, new_host, build, note, quarter):
    host, program = new_host(), build("device/roce/numbered_messages.c", "-libverbs")
    faults = [f"--fault={kind},p=3%" for kind in ["lose", "reorder", "duplicate"]]

    def dropped_in(seed):
        ended = start(*host.prefix, *UNPRIVILEGED, *run, "--link=roce", *faults, f"--seed={seed}",
                      "--require-use", "--", program).exits()
        return int(re.search(r"(\d+) dropped packet", ended.stderr)[1])

    with ThreadPoolExecutor(8) as pool:
        dropped = sum(pool.map(dropped_in, range(quarter, RUNS, 4)))
    assert dropped > RUNS
    note(f"{RUNS // 4} runs, {dropped} packets dropped")
