"""The ordinary tests under AddressSanitizer and UndefinedBehaviorSanitizer."""

import subprocess
from pathlib import Path


def test_no_sanitizer_finds_anything():
    subprocess.run([Path(__file__).parents[2] / "dev", "test", "asan"], check=True, timeout=3600)
