#pragma once

#include <sys/types.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "base/unique_fd.hpp"
#include "verbena/error.hpp"

namespace verbena::cli {

// A file that appears at its path whole and synced, or not at all. Until `publish`, whatever is at
// the path stays untouched. Call open, fill it, then seal and publish.
class OutputFile {
 public:
  explicit OutputFile(std::string path) : path_(std::move(path)) {}
  // One that replaces nothing. It takes the first free path of those numbered 1, 2 and so on, which
  // are all in one folder.
  explicit OutputFile(std::function<std::string(unsigned)> numbered_path)
      : path_(numbered_path(1)), numbered_path_(std::move(numbered_path)) {}
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  // Fails if the path could not be written later.
  Result<> open();
  // The file is then one hole of this size.
  Result<> resize(std::uint64_t size);
  // Lets the disk start on what has been written, so that `seal` has less to wait for.
  void start_writeback() const;
  // Makes the contents durable. A file being replaced keeps its permissions; a new one gets
  // `permissions`, less the umask.
  Result<> seal(mode_t permissions);
  // Fails only if the path holds what it held before.
  Result<> publish();
  // After `publish` has failed: leaves the data under its temporary name, if it still has one.
  std::optional<std::string> keep_draft();

  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] int fd() const { return file_.get(); }
  [[nodiscard]] std::uint64_t size() const;

 private:
  Result<> check_target() const;
  Result<> set_owner_and_mode(mode_t permissions);
  Result<> give_draft_name();
  Result<> publish_as_new();
  [[nodiscard]] bool sync_folder() const;
  [[nodiscard]] std::string unnamed_path() const;
  [[nodiscard]] tl::unexpected<Error> cannot_write(std::string_view why) const;

  std::string path_;  // As the user gave it.
  std::function<std::string(unsigned)> numbered_path_;
  std::filesystem::path target_;  // With symbolic links followed.
  std::filesystem::path draft_;   // A name beside the target, which is to be removed.
  UniqueFd file_;
};

}  // namespace verbena::cli
