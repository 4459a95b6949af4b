#pragma once

#include <atomic>
#include <cstdint>

// How the stand-in for an adapter's library behaves. Tests find `adapter` with dlsym.
struct AdapterSettings {
  // As for a process without CAP_IPC_LOCK. Each protection domain counts as a process.
  std::atomic<bool> enforces_limit = false;
  // As Intel's iWARP driver: a failed connect is a rejection with the caller's own private data.
  std::atomic<bool> echoes_requests = false;
  std::atomic<std::uint64_t> most_pinned = 0;  // By one domain at any time.
};
