"""People migrate in order to upgrade: today's build works with the release, in both directions."""

import os
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from harness import BUILD, MIB, ROOT, injecting
from harness.files import are_identical, write_noise

RELEASE = "e8c2061"
SECURITIES = ["none", "encrypted", "authenticated"]
LINKS = {"local": "auto", "tcp": "tcp"}
MODES = ["precopy", "postcopy", "auto"]


@dataclass
class Version:
    prefix: Path
    peer: Path  # c_peer.c, built with this version's headers and library.

    @property
    def verbena(self):
        return self.prefix / "bin" / "verbena"


def build_release(prefix):
    git = ["git", "-c", "safe.directory=*", "-C", ROOT]
    archive = subprocess.run([*git, "archive", RELEASE], capture_output=True)
    if archive.returncode != 0:
        pytest.fail(f"git cannot read the release, {RELEASE} ({archive.stderr.decode().strip()}); "
                    "in a shallow clone, run `git fetch --unshallow`", pytrace=False)
    with tempfile.TemporaryDirectory(dir=prefix.parent) as tree:
        subprocess.run(["tar", "-x"], input=archive.stdout, cwd=tree, check=True)
        for step in ["--preset release", "--build --preset release",
                     "--install build --prefix installed"]:
            subprocess.run(["cmake", *step.split()], cwd=tree, check=True)
        Path(tree, "installed").rename(prefix)  # So that the cache is whole or absent.


def version_at(prefix, folder):
    flags = subprocess.check_output(["pkg-config", "--cflags", "--libs", "verbena"], text=True,
                                    env=os.environ | {"PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig"})
    subprocess.run(["cc", "-O2", "-Wall", "-Wextra", "-Werror", "-pthread", "-o", folder / "c_peer",
                    Path(__file__).with_name("c_peer.c"), *flags.split()], check=True)
    return Version(prefix.resolve(), folder / "c_peer")


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    prefix = BUILD / f"release-{RELEASE}"
    if not prefix.exists():
        build_release(prefix)
    return version_at(prefix, tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="module")
def today(prefix, tmp_path_factory):
    return version_at(prefix, tmp_path_factory.mktemp("today"))


@pytest.fixture(params=["upgrade", "downgrade"])
def ends(request, release, today):
    """The source's version and the destination's."""
    return (release, today) if request.param == "upgrade" else (today, release)


@pytest.fixture(autouse=True)
def each_finds_its_own_device(monkeypatch):
    monkeypatch.delenv("VERBENA_DEVICE_LIBRARY", raising=False)


def address_of(receiver):
    return receiver.says(r"Listening on (\S+)\n")[1]


@pytest.fixture
def migrate(start, userfaultfd):
    """Moves the live workload between two Versions, whose peers check every byte."""
    def move(source, destination, mode, security, link):
        start(source.verbena, "keygen", "key").exits()
        key = ["key", "no-encryption"][:SECURITIES.index(security)]

        def start_peer(version, *words):
            return start("env", f"LD_LIBRARY_PATH={version.prefix}/lib",
                         f"VERBENA_LINK={LINKS[link]}", version.peer, *words, mode, *key)
        receiver = start_peer(destination, "receive", "127.0.0.1:0")
        sender = start_peer(source, "send", address_of(receiver))

        for version, peer in [(source, sender), (destination, receiver)]:
            report = peer.exits().json
            assert (report["security"], report["link"]) == (security, link)
            assert report["mode"] == ("precopy" if mode == "precopy" else "postcopy")
            assert mode == "postcopy" or report["passes"] > 1, "no page moved twice"
            loaded = [Path(name).resolve() for name in re.findall("loaded (.*)", peer.stderr)]
            assert len(loaded) == 2 and all(it.is_relative_to(version.prefix) for it in loaded)
    return move


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("security", SECURITIES)
@pytest.mark.parametrize("mode", MODES)
def test_live_workload(migrate, ends, mode, security, link):
    migrate(*ends, mode, security, link)


@pytest.mark.parametrize("mode", MODES)
def test_released_program_on_todays_library(migrate, release, today, mode):
    upgraded = Version(today.prefix, release.peer)
    migrate(upgraded, upgraded, mode, "encrypted", "local")


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("security", SECURITIES)
def test_file(start, folder, ends, security, link):
    source, destination = ends
    with write_noise(folder / "in", 9 * MIB + 1).open("ab") as file:
        file.truncate(12 * MIB + 5)
    (folder / "in").chmod(0o700)
    start(source.verbena, "keygen", "key").exits()  # The other version has to read it.
    options = ["--json", f"--link={LINKS[link]}",
               *["--key-file=key", "--no-encryption"][:SECURITIES.index(security)]]
    receiver = start(destination.verbena, "receive", "127.0.0.1:0", "--output=out", *options)
    for end in (start(source.verbena, "send", "in", address_of(receiver), *options), receiver):
        assert (end.exits().json["security"], end.json["link"]) == (security, link)
    assert are_identical(folder / "in", folder / "out")
    assert (folder / "out").stat().st_mode & 0o777 == 0o700


def test_released_receiver_is_too_old_for_a_pipe(start, release, today):
    receiver = start(release.verbena, "receive", "127.0.0.1:0", "--output=out")
    start(today.verbena, "send", "-", address_of(receiver)).fails("too old.*upgrade Verbena")
    assert receiver.is_running()


def test_released_sender_reaches_a_folder(start, folder, release, today):
    (folder / "store").mkdir()
    server = start(today.verbena, "receive", "127.0.0.1:0", "--output-dir=store")
    start(release.verbena, "send", write_noise(folder / "in", MIB), address_of(server)).exits()
    assert are_identical(folder / "in", *(folder / "store").iterdir())


def test_released_sender_hears_of_a_failed_rename(start, receive, folder, release):
    receiver = receive("out", prefix=injecting("?rename,?renameat,renameat2:error=EIO"))
    start(release.verbena, "send", write_noise(folder / "in", MIB),
          receiver.address).fails("cannot write out")


@pytest.mark.parametrize("mode", ["precopy", "postcopy"])
def test_saved_guest(start, source, incoming, ends, mode):
    saver, restorer = ends
    receiver = start(saver.verbena, "receive", "127.0.0.1:0", "--output=guest.state")
    source.configure([], {"downtime-limit": 2000})
    source.qmp("migrate", {"uri": address_of(receiver)})
    receiver.exits()
    target = incoming(capabilities=["postcopy-ram"] * (mode == "postcopy"))
    start(restorer.verbena, "send", "--qemu", f"--mode={mode}", "guest.state",
          target.address).exits()
    assert target.is_intact()
