"""Files to send, and the check that they arrived."""

import filecmp
import random

from harness import MIB


def write_noise(path, size):
    """No two pages of it are alike, and any user can read it."""
    noise = random.Random(size)
    with path.open("wb") as file:
        for offset in range(0, size, MIB):
            file.write(noise.randbytes(min(MIB, size - offset)))
    path.chmod(0o644)
    return path


def are_identical(first, second):
    filecmp.clear_cache()
    return filecmp.cmp(first, second, shallow=False)


def space_used(path):
    return path.stat().st_blocks * 512
