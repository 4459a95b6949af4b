"""The manual's commands are run, its code is that of the examples, and its links lead somewhere."""

import re

import pytest

from harness import BUILD, MIB, ROOT
from harness.files import write_noise
from harness.manual import PAGES, blocks_of

# A reader waits a second for a server. The test waits until it listens.
PRELUDE = r"""
set -e
mount --bind hosts /etc/hosts
trap 'kill $(jobs -p) 2>/dev/null || true' EXIT
sleep() {
    until ss -Hltxnp | grep -qE "pid=($!|$(tr ' ' '|' </proc/$!/task/$!/children)0),"; do
        kill -0 $!
        command sleep 0.01
    done
}
"""
# `./dev` is what runs this test, so only its commands' names are checked. Nothing is installed as
# root here; `./dev interop` does that in a root of its own.
STAND_INS = {"dev": f'grep -qE "^    $1\\)" {ROOT}/dev', "bin/sudo": "true"}


def script_of(page):
    """What is typed at `(qemu)` goes to the command before it."""
    script = "".join(blocks_of(page, "sh"))
    for block in blocks_of(page, "console"):
        # The lines after a command are what it prints, but for the seed and the process id.
        for command, output in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", block, re.MULTILINE):
            script += f"{command} >printed 2>&1 || true\n"
            script += "".join(f'grep -qF "{line.partition("[")[0]}" printed\n'
                              for line in output.splitlines() if "--seed" not in line)
    return re.sub(r"\n((?:\(qemu\) .*\n)+)", r" <<'END'\n\1END\n", script).replace("(qemu) ", "")


@pytest.mark.parametrize("page", [it for it in PAGES if script_of(it)], ids=lambda it: it.name)
def test_commands(start, new_host, prefix, folder, page, userfaultfd):
    if "x-postcopy-ram" in script_of(page) and not userfaultfd:
        pytest.skip("the kernel forbids this user the userfaultfd that QEMU needs")
    (folder / "bin").mkdir()
    for name, text in STAND_INS.items():
        (folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (folder / name).chmod(0o755)
    (folder / "build").symlink_to(BUILD)
    (folder / "examples").symlink_to(ROOT / "examples")
    (folder / "hosts").write_text("127.0.0.1 localhost host-b\n")
    write_noise(folder / "guest.mem", MIB)
    script = f'export HOME={folder} PATH={folder}/bin:{prefix}/bin:$PATH {PRELUDE}{script_of(page)}'
    start(*new_host().prefix, "bash", "-xc", script).exits(patience=120)


@pytest.mark.parametrize("page", PAGES, ids=lambda it: it.name)
def test_code(page):
    examples = " ".join(word for file in (ROOT / "examples").iterdir()
                        for word in file.read_text().split())
    for block in blocks_of(page, "c", "cpp"):
        assert " ".join(block.split()) in examples


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")
            for heading in re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)]


def broken_links_of(page):
    links = re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose_of(page))
    targets = [(page.parent / path if path else page, anchor) for path, anchor in links]
    return [(target, anchor) for target, anchor in targets
            if not target.exists() or anchor and anchor not in anchors_of(target)]


@pytest.mark.parametrize("page", PAGES, ids=lambda it: it.name)
def test_links(page):
    assert not broken_links_of(page)


@pytest.mark.parametrize("page", PAGES, ids=lambda it: it.name)
def test_installed_links(prefix, page):
    assert not broken_links_of(prefix / "share/doc/verbena" / page.relative_to(ROOT))
