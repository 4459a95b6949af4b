"""What an installation shows its users, and how the source is layered."""

import re

import pytest

from harness import ROOT
from harness.process import exports_of, output_of

# Each folder may include from those before it.
ENGINE = ["base", "errors", "compression", "crypto", "rdma", "memory", "stats", "session",
          "migration", "qemu", "tunnel", "api", "cli"]
# Except that the first of each pair, with all that is in it, may include none of the rest.
APART = [
    ("memory", "rdma"),
    ("session", "memory", "stats"),
    ("qemu", "session", "migration"),
    ("tunnel", "migration", "qemu"),
    ("qemu/format", "rdma", "qemu/rdma", "qemu/save", "qemu/restore"),
    ("qemu/rdma", "qemu/save", "qemu/restore"),
    ("qemu/save", "qemu/restore"),
    ("qemu/restore", "qemu/save"),
    ("migration/protocol", "rdma", "migration/transfer", "migration/source",
     "migration/destination"),
    ("migration/transfer", "migration/source", "migration/destination"),
    ("migration/source", "migration/destination"),
    ("migration/destination", "migration/source"),
    ("cli/output", "cli/commands", "cli/demo"),
    ("cli/unpack", "cli/commands", "cli/demo", "cli/output"),
]
DEVICE = ["os", "memory", "verbs", "cm", "stream", "roce", "debug", "abi", "discovery"]
# Only this file of the device may look into a provider's folder from outside.
DEVICE_PROVIDERS = {"stream", "roce"}
CHOOSES_THE_PROVIDER = ("device", "abi", "providers.cpp")
# `verbena run` prepares what these describe, for the device to use.
SHARED_WITH_THE_COMMAND = {"device/debug/fault_spec.hpp", "device/debug/run_record.hpp",
                           "device/debug/trace_file.hpp"}
FIRST_C_API = {f"verbena_{name}" for name in """
    last_code last_error listen migration_cancel migration_fd migration_free migration_poll
    migration_report migration_wait receive receiver_address receiver_free send start_receive
    start_send version""".split()}
CPP_API = {"Key", "Migration", "Receiver", "Steering", "send", "send_to_qemu"}


def may_include(folder, header):
    home = header.split("/")
    if folder[0] == "device":
        if home[0] == "device" and home[1] in DEVICE_PROVIDERS:
            return folder[1] == home[1] or folder == CHOOSES_THE_PROVIDER
        return home[0] == "base" or (
            home[0] == "device" and DEVICE.index(home[1]) <= DEVICE.index(folder[1]))
    if home[0] == "device":
        return folder[0] == "cli" and header in SHARED_WITH_THE_COMMAND
    if home[0] == "verbena":
        return folder[0] != "base"
    is_across = any("/".join(folder).startswith(f"{first}/") and header.startswith(f"{other}/")
                    for first, *rest in APART for other in rest)
    return ENGINE.index(home[0]) <= ENGINE.index(folder[0]) and not is_across


def includes_of(file):
    return re.findall(r'^#include "(.*)"', file.read_text(), re.MULTILINE)


def test_dependencies_point_one_way():
    sources = list((ROOT / "src").rglob("*.?pp"))
    assert len(sources) > 100
    assert not [(file, header) for file in sources for header in includes_of(file)
                if not may_include(file.relative_to(ROOT / "src").parts, header)]
    assert not [header for file in (ROOT / "include" / "verbena").iterdir()
                for header in includes_of(file) if not header.startswith("verbena/")]


def test_only_the_devices_providers_know_a_wire():
    sources = [file for folder in ("verbs", "cm", "debug")
               for file in (ROOT / "src" / "device" / folder).iterdir()]
    assert len(sources) > 50
    assert not [file for file in sources
                if re.search(r"wire::|os/sockets\.hpp|\bLink\b", file.read_text())]


def test_the_protocol_does_no_io():
    """It may include the session's messages, but nothing that leads on to a connection."""
    files, seen = list((ROOT / "src" / "migration" / "protocol").iterdir()), set()
    while files:
        headers = {it for it in includes_of(files.pop()) if not it.startswith("verbena/")} - seen
        seen |= headers
        files += [ROOT / "src" / header for header in headers]
    assert "session/messages.hpp" in seen
    assert not [header for header in seen if header.startswith("rdma/")]


def test_the_library_names_no_option_of_the_command():
    options = set(re.findall(r'"(--[a-z-]{4,})', (ROOT / "src/cli/command_line.cpp").read_text()))
    assert "--insecure" in options
    assert not [(file, option) for layer in ENGINE[:-1]
                for file in (ROOT / "src" / layer).rglob("*.?pp")
                for text in re.findall(r'"[^"\n]*"', file.read_text())
                for option in options if option in text]


def c_functions(prefix):
    header = (prefix / "include" / "verbena" / "verbena.h").read_text()
    return set(re.findall(r"^\w.*[ *](verbena_\w+)\(", header, re.MULTILINE))


def test_the_library_exports_the_two_apis_and_nothing_else(prefix):
    library = prefix / "lib" / "libverbena.so"
    exports = exports_of(library)
    later_c_api = c_functions(prefix) - FIRST_C_API
    in_cpp = {name for name in exports if name.endswith("@@VERBENA_CXX_2")}
    assert exports - in_cpp == ({f"{name}@@VERBENA_1" for name in FIRST_C_API} |
                                {f"{name}@@VERBENA_3" for name in later_c_api})
    readable = output_of("c++filt", *(name.partition("@")[0] for name in in_cpp)).splitlines()
    function_or_method = re.compile(r"verbena::(\w+)(::[^:(]+(\[abi:cxx11\])?)?\(")
    assert {function_or_method.match(name)[1] for name in readable} == CPP_API
    assert "soname: [libverbena.so.1]" in output_of("readelf", "-d", library)


def test_the_library_can_neither_print_nor_handle_signals(prefix):
    needs = output_of("nm", "-D", "--undefined-only", prefix / "lib" / "libverbena.so")
    assert " getaddrinfo@" in needs
    forbidden = r" (sigaction|signal|f?puts|_*f?printf\w*|perror|_ZSt4cerr|_ZSt4cout)@"
    assert not re.findall(forbidden, needs)


@pytest.mark.parametrize("compiler", ["cc -std=c99 -xc", "c++ -std=c++11 -xc++"])
def test_the_c_header_is_plain(start, prefix, compiler):
    start(*compiler.split(), "-fsyntax-only", "-Wall", "-Wextra", "-pedantic", "-Werror",
          prefix / "include" / "verbena" / "verbena.h").exits()


def test_the_manual_pages_name_every_option_and_function(prefix):
    def words_of(page):
        text = (prefix / "share" / "man" / page).read_text().replace("\\-", "-")
        return set(re.findall(r"--[a-z-]+|verbena_\w+", text))

    verbena = prefix / "bin" / "verbena"
    for command in re.findall(r"^  ([a-z]+) ", output_of(verbena, "--help"), re.MULTILINE):
        text = output_of(verbena, command, "--help")
        assert "Example" in text
        assert set(re.findall(r"--[a-z-]+", text)) <= words_of("man1/verbena.1")
    assert c_functions(prefix) <= words_of("man3/libverbena.3")
    assert c_functions(prefix) == {page.stem for page in prefix.glob("share/man/man3/verbena_*")}


@pytest.mark.parametrize("words, expected", [
    (["re"], ["receive"]),
    (["demo", "--dirty"], ["--dirty-set", "--dirty-rate"]),
    (["receive", "--ou"], ["--output", "--output-dir"]),
    (["send", "--mode", "p"], ["precopy", "postcopy"]),
    (["send", "--link", "=", ""], ["auto", "tcp", "roce"]),
    (["send", "--key-file", ""], []),
    (["run", "--", "rpin"], ["rping"])])
def test_bash_completion(prefix, words, expected):
    script = """source "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
                _verbena "$1" "${@: -1}" "${@: -2:1}"; printf '%s\\n' "${COMPREPLY[@]}" """
    offered = output_of("bash", "-c", script, prefix / "share/bash-completion/completions/verbena",
                        prefix / "bin" / "verbena", *words)
    assert set(offered.split()) == set(expected)
