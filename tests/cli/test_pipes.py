"""`send -`, `receive --output -`, `--connect-wait` and `receive --output-dir`."""

import json
import os
import re
import signal
import subprocess

import pytest

from harness import GIB, MIB
from harness.files import are_identical, write_noise
from harness.process import free_port, wait_until


@pytest.fixture
def piped(start, verbena):
    """Starts `verbena send -` behind a command."""
    def start_sender(source, *options):
        feeder = start(*source, stdout=subprocess.PIPE)
        with feeder.popen.stdout as pipe:
            return start(verbena, "send", "-", *options, stdin=pipe)
    return start_sender


@pytest.fixture
def receive_into(start, verbena):
    """Starts `verbena receive --output -` in front of a command, and returns both."""
    def start_receiver(sink, *options):
        receiver = start(verbena, "receive", "127.0.0.1:0", "-o", "-", *options,
                         stdout=subprocess.PIPE)
        receiver.address = receiver.says(r"Listening on (\S+)\n")[1]
        with receiver.popen.stdout as pipe:
            return receiver, start(*sink, stdin=pipe)
    return start_receiver


@pytest.mark.parametrize("size", [0, 1, 9 * MIB + 1])
def test_a_pipe_becomes_a_private_file(piped, receive, folder, key, size):
    file, receiver = write_noise(folder / "in", size), receive("out", key, "--json")
    sent = piped(["cat", file], receiver.address, key, "--json").exits().json
    assert are_identical(file, folder / "out") and (folder / "out").stat().st_mode & 0o777 == 0o600
    assert sent["bytes"]["payload"] == receiver.exits().json["bytes"]["payload"] == size
    assert sent["security"] == "encrypted"


@pytest.mark.parametrize("is_piped", [False, True])
def test_a_file_or_a_pipe_goes_into_a_pipe(start, verbena, piped, receive_into, folder, is_piped):
    file = write_noise(folder / "in", 5 * MIB + 1)
    os.truncate(file, 7 * MIB)
    receiver, sink = receive_into(["cmp", file])
    (piped(["cat", file], receiver.address) if is_piped
     else start(verbena, "send", file, receiver.address)).exits()
    assert "turned away" not in receiver.exits().stderr
    sink.exits()


def test_a_pipe_survives_cuts(piped, receive_into, relay, folder, key):
    file = write_noise(folder / "in", 9 * MIB)
    receiver, sink = receive_into(["cmp", file], key)
    between = relay(receiver.address, seed=5, longest_life=2 * MIB)
    sender = piped(["cat", file], between.address, key, "--link=tcp", "--json", "--connect-wait=1m")
    assert sender.exits().json["reconnections"] > 0
    receiver.exits()
    sink.exits()


def test_a_long_pipe_takes_little_memory(piped, receive_into):
    receiver, sink = receive_into(["wc", "-c"])
    sender = piped(["head", "-c", GIB, "/dev/zero"], receiver.address)
    for end in sender, receiver:
        usage = wait_until(lambda: (it := os.wait4(end.pid, os.WNOHANG))[0] and it[2], "its end")
        is_sanitized = "VERBENA_SANITIZER_RUNTIME" in os.environ
        assert usage.ru_maxrss << 10 < (512 if is_sanitized else 64) * MIB
    assert int(sink.exits().stdout) == GIB


@pytest.mark.parametrize("link", ["auto", "tcp"])
def test_both_fail_if_the_reader_leaves(piped, receive_into, link):
    receiver, _ = receive_into(["head", "-c", MIB])
    piped(["yes"], receiver.address, f"--link={link}").fails("standard output: Broken pipe")
    receiver.fails("cannot write to standard output: Broken pipe")


def test_both_fail_past_the_largest_size(piped, receive, folder):
    receiver = receive("out", "--max-size=1M")
    piped(["yes"], receiver.address).fails("longer than the receiver's --max-size of 1")
    receiver.fails("--max-size")
    assert not list(folder.iterdir())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("output", ["out", "-"])
def test_a_stream_that_was_cut_short_is_a_failure(start, verbena, receive, folder, output, number):
    receiver = receive(output)
    sender = start(verbena, "send", "-", receiver.address)
    sender.popen.stdin.write(bytes(2 * MIB))  # More than the pipe holds, so it has begun.
    sender.signal(number)
    receiver.fails("the sender")
    assert not list(folder.iterdir())


def test_input_that_cannot_be_read_fails_both(start, verbena, receive, folder):
    receiver, directory = receive("out"), os.open(folder, os.O_RDONLY)
    start(verbena, "send", "-", receiver.address, stdin=directory).fails("Is a directory")
    os.close(directory)
    receiver.fails("cannot read from standard input")
    assert not list(folder.iterdir())


def test_json_cannot_share_standard_output(start, verbena):
    start(verbena, "receive", "127.0.0.1:0", "-o", "-", "--json").fails("would mix", status=2)


@pytest.mark.parametrize("is_piped", [False, True])
def test_the_sender_may_start_first(start, verbena, piped, folder, is_piped):
    file, address = write_noise(folder / "in", MIB), f"127.0.0.1:{free_port()}"
    words = [address, "--connect-wait=1m"]
    sender = piped(["cat", file], *words) if is_piped else start(verbena, "send", file, *words)
    sender.says("Waiting up to")
    start(verbena, "receive", address, "-o", "out").exits()
    sender.exits()
    assert are_identical(file, folder / "out")


def test_the_wait_ends_by_itself_or_by_a_signal(start, verbena, folder):
    words = [verbena, "send", write_noise(folder / "in", 1), f"127.0.0.1:{free_port()}"]
    start(*words, "--connect-wait=200ms").fails("nobody is listening")
    sender = start(*words, "--connect-wait=1h")
    sender.says("Waiting up to")
    sender.signal(signal.SIGINT)
    sender.fails("cancelled")


@pytest.fixture
def server(start, verbena, folder):
    (folder / "store").mkdir()
    receiver = start(verbena, "receive", "127.0.0.1:0", "--output-dir=store", "--json")
    receiver.address = receiver.says(r"Listening on (\S+)\n")[1]
    return receiver


def results_of(server):
    server.signal(signal.SIGTERM)
    return [json.loads(line) for line in server.exits().stdout.splitlines()]


def test_a_folder_takes_senders_side_by_side(start, verbena, server, folder):
    slow = start(verbena, "send", "-", server.address)
    slow.popen.stdin.write(bytes(2 * MIB))
    files = []
    for number in range(6):
        (folder / str(number)).mkdir()
        files.append(write_noise(folder / str(number) / "same name", 3 * MIB + number))
    for sender in [start(verbena, "send", file, server.address) for file in files]:
        sender.exits()
    stored = sorted((folder / "store").iterdir(), key=lambda it: it.stat().st_size)
    assert len(stored) == 6 and all(map(are_identical, files, stored))
    assert all(re.fullmatch(r"\d{8}T\d{6}Z(\.\d)?-same_name", it.name) for it in stored)

    slow.popen.stdin.close()
    slow.exits()
    outputs = {folder / result["output"] for result in results_of(server)}
    assert outputs == set((folder / "store").iterdir()) and len(outputs) == 7


@pytest.mark.parametrize("name, stored", [
    ("..x", "..x"), ("-rf", "-rf"), ("a\nb\x1b$(c)", "a_b___c_"), ("größe", "größe"),
    (os.fsdecode(b"\xff"), "_"), ("x" * 255, "x" * 200)], ids=range(6))
def test_a_name_is_only_a_hint(start, verbena, server, folder, name, stored):
    start(verbena, "send", write_noise(folder / name, 1), server.address).exits()
    assert [it.name.partition("Z-")[2] for it in (folder / "store").iterdir()] == [stored]


def test_a_failure_leaves_nothing_and_the_folder_is_still_served(start, verbena, server, folder):
    doomed = start(verbena, "send", "-", server.address)
    doomed.popen.stdin.write(bytes(2 * MIB))
    doomed.signal(signal.SIGTERM)
    server.says("verbena: ")
    start(verbena, "send", write_noise(folder / "in", 1), server.address).exits()
    assert sorted(it["status"] for it in results_of(server)) == ["cancelled", "completed"]
    assert len(list((folder / "store").iterdir())) == 1


def test_a_file_resumes_into_a_folder(start, verbena, server, relay, folder):
    file = write_noise(folder / "in", 24 * MIB)
    between = relay(server.address, seed=3, longest_life=16 * MIB)
    sender = start(verbena, "send", file, between.address, "--link=tcp", "--json",
                   "--connect-wait=1m")
    assert sender.exits().json["reconnections"] > 0
    assert are_identical(file, *(folder / "store").iterdir())


def test_a_folder_takes_guests(start, verbena, server, source, incoming, folder):
    source.configure([], {"downtime-limit": 2000})
    source.qmp("migrate", {"uri": server.address})
    server.says("Received")
    [guest] = (folder / "store").iterdir()
    target = incoming()
    start(verbena, "send", "--qemu", guest, target.address).exits()
    assert guest.name.endswith("-guest.state") and target.is_intact()


def test_a_missing_folder_is_named_at_once(start, verbena):
    receiver = start(verbena, "receive", "127.0.0.1:0", "--output-dir=missing")
    receiver.fails("cannot write into missing:")


def test_ctrl_c_is_not_taken_for_the_end_of_the_pipe(start, verbena, receive, folder):
    for _ in range(10):
        receiver = receive("out")
        job = start("sh", "-c",
                    f"trap : INT; (echo a; exec cat) | {verbena} send - {receiver.address}")
        receiver.says("using device")
        os.killpg(job.popen.pid, signal.SIGINT)
        job.fails("cancelled")
        # If its sender left before it began, it waits for another.
        receiver.signal(signal.SIGTERM)
        receiver.popen.wait()
        assert not (folder / "out").exists()


def test_a_closed_stream_is_neither_an_empty_input_nor_an_output(start, verbena, receive, folder):
    start("sh", "-c", f"{verbena} send - {receive('out').address} <&-").fails("standard input")
    assert not (folder / "out").exists()
    receiver = start("sh", "-c", f"exec {verbena} receive 127.0.0.1:0 -o - >&-")
    start(verbena, "send", write_noise(folder / "in", MIB),
          receiver.says(r"Listening on (\S+)\n")[1]).fails("standard output")
    receiver.fails("standard output")


def test_a_file_on_standard_input_must_not_change(start, verbena, receive, folder):
    file, receiver = write_noise(folder / "in", 64 * MIB), receive("out")
    with file.open() as opened:
        sender = start(verbena, "send", "-", receiver.address, "--max-bandwidth=1M", stdin=opened)
        wait_until(lambda: os.lseek(opened.fileno(), 0, os.SEEK_CUR) != 0, "a read")
    os.truncate(file, 0)
    sender.fails("changed while it was being sent")
    receiver.exits(1)
    assert not (folder / "out").exists()


def test_a_pipe_is_compressed_under_a_low_bandwidth_limit(start, verbena, receive, folder):
    (folder / "in").write_bytes(b"".join(b"%d\n" % number for number in range(50_000)))
    receiver = receive("out")
    with open(folder / "in", "rb") as file:
        sender = start(verbena, "send", "-", receiver.address, "--compress", "--max-bandwidth=500K",
                       "--json", stdin=file)
    assert sender.exits().json["bytes"]["saved"] > 100_000
    receiver.exits()
    assert (folder / "out").read_bytes() == (folder / "in").read_bytes()
