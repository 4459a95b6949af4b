#pragma once

#include <gmock/gmock.h>

#include "device/ids.hpp"

namespace conformance {

using Settings = std::vector<std::pair<const char*, const char*>>;

// The device reads its settings once in a process, so `body` gets a child of its own. Returns
// what that wrote to standard error, up to and with its exit.
inline std::string in_own_process(const Settings& settings, const std::function<void()>& body) {
  const int file = memfd_create("errors", MFD_CLOEXEC);
  Child child([&](const Line&) {
    alarm(120);
    for (const auto& [name, value] : settings) setenv(name, value, 1);
    dup2(file, STDERR_FILENO);
    EXPECT_NO_THROW(body());
    std::exit(testing::Test::HasFailure() ? 1 : 0);
  });
  const bool succeeded = child.succeeds();
  std::string text(lseek(file, 0, SEEK_END), '\0');
  EXPECT_EQ(pread(file, text.data(), text.size(), 0), std::ssize(text));
  close(file);
  EXPECT_TRUE(succeeded) << text;
  return text;
}

}  // namespace conformance
