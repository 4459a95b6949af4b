"""The blocks of code in the manual."""

import re

from harness import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks_of(page, *languages):
    blocks = re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)
    return [text for language, text in blocks if language in languages]


def cmake_project(folder, marker):
    """Makes a user's project of examples/move.cpp and the manual's block that has `marker`."""
    [text] = [it for it in blocks_of(ROOT / "docs" / "install.md", "cmake") if marker in it]
    folder.mkdir()
    (folder / "CMakeLists.txt").write_text(text)
    (folder / "move.cpp").write_text((ROOT / "examples" / "move.cpp").read_text())
    return folder
