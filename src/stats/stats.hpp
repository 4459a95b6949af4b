#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "rdma/connection.hpp"
#include "verbena/options.hpp"

namespace verbena {

// What has moved in one step.
struct Tally {
  PageCounts pages;
  std::uint64_t payload = 0;
  std::uint64_t covered = 0;  // The bytes of its zero pages too.
  std::uint64_t saved = 0;    // Of the payload, by compression.
};

// Keeps one end's accounts: its Report, and the Progress that it shows on the way.
class Stats {
 public:
  explicit Stats(const Options& options) : options_(options) {}

  [[nodiscard]] Report& report() { return report_; }

  void connected(const rdma::Connection& connection, Time when);
  // Without an RDMA device.
  void connected(std::string link, Time when);
  void begin_round(std::uint64_t size, std::uint64_t dirty_rate = 0);
  void landed(const Tally& step);
  // Calls the progress hook if that is due, and returns when it next will be.
  Time show_progress();

  void paused();
  void resumed() { paused_.reset(); }
  // Again after each break, with the bytes that are still missing.
  void begin_postcopy(std::uint64_t size);
  [[nodiscard]] Clock::duration time_paused() const { return Clock::now() - paused_.value(); }
  // Ends the last phase; only the first call counts.
  void stop();

  // These tell the application.
  void notice(const std::string& text) const;
  [[nodiscard]] std::optional<std::string> report_outage(const Failure& cause) const;
  // Whether any page has landed since the last call.
  bool take_advance() { return std::exchange(has_advanced_, false); }

  [[nodiscard]] Report conclude(Status status, const Expected<>& outcome);

 private:
  void record(const Tally& step);

  const Options& options_;
  Report report_;
  std::optional<Time> connected_;
  std::optional<Time> first_round_;
  std::optional<Time> paused_;
  std::optional<Time> postcopy_;
  std::optional<Time> stopped_;
  bool has_advanced_ = false;

  Progress progress_;
  Time round_began_;
  bool is_round_counted_ = false;
  std::uint64_t covered_ = 0;
  struct Sample {
    Time when;
    std::uint64_t payload = 0;
    std::uint64_t covered = 0;
  } shown_;
};

}  // namespace verbena
