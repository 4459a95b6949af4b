"""What this kernel allows, found without the product: if that lost a feature, tests must fail."""

import contextlib
import ctypes
import fcntl
import os
import struct

import seccomp

USER_MODE_ONLY = 1
UFFDIO_API = 0xC018AA3F
WRITE_PROTECTION, ASYNCHRONOUS_PROTECTION = 1 << 0, 1 << 15


def userfaultfd_features(flags=USER_MODE_ONLY):
    """None, if such a userfaultfd is forbidden."""
    number = seccomp.resolve_syscall(seccomp.Arch.NATIVE, "userfaultfd")
    descriptor = ctypes.CDLL(None).syscall(number, os.O_CLOEXEC | flags)
    if descriptor < 0:
        return None
    with contextlib.closing(os.fdopen(descriptor, "rb")) as file:
        answer = fcntl.ioctl(file, UFFDIO_API, struct.pack("QQQ", 0xAA, 0, 0))
        return struct.unpack("QQQ", answer)[1]


def sees_kernel_faults():
    return userfaultfd_features(0) is not None or os.access("/dev/userfaultfd", os.R_OK | os.W_OK)


def has_feature(feature):
    return bool((userfaultfd_features() or 0) & feature)
