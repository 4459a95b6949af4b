#pragma once

#include <future>

#include <gmock/gmock.h>

#include "memory/workload.hpp"
#include "rdma/test_device.hpp"
#include "verbena/verbena.hpp"

namespace verbena::test {

using namespace std::chrono_literals;

inline std::string message_of(const Report& report) {
  return report.error ? report.error->message : "no error";
}

inline testing::AssertionResult completed(const Report& report) {
  if (report.status == Status::kCompleted) return testing::AssertionSuccess();
  return testing::AssertionFailure() << message_of(report);
}

inline testing::AssertionResult ended(const Report& report, Status status, ErrorCode code,
                                      std::string_view words) {
  if (report.status == status && report.error->code == code &&
      report.error->message.find(words) != std::string::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure()
         << "status " << static_cast<int>(report.status) << ": " << message_of(report);
}

// One migration between two threads. By default it moves 4 MiB at rest and counts the hooks' calls.
struct Trip {
  explicit Trip(Mode mode = Mode::kPrecopy) {
    fill(from.bytes());
    source.regions = {{"ram", from.bytes()}};
    source.tracking = Tracking::kNone;
    source.pause = [this] { return ++pauses, Result<>(); };
    source.resume = [this] { ++resumes_at_source; };
    places = {{.memory = to.bytes()}};
    destination.place = [this](std::span<const RegionInfo>) { return places; };
    destination.resume = [this] { ++resumes_at_destination; };
    destination.touches_only_in_user_mode = true;
    send_options.mode = receive_options.mode = mode;
    receive_options.cancel = cancel_receiver.get_token();
    send_options.cancel = cancel_sender.get_token();
  }
  Trip(const Trip&) = delete;
  Trip& operator=(const Trip&) = delete;
  ~Trip() { cancel_receiver.request_stop(); }

  // Every page is dirty again after each round, and no pause is short enough.
  void never_converge() {
    source.tracking = Tracking::kBitmap;
    source.collect_dirty = [](std::size_t, std::span<std::uint64_t> bitmap) {
      return std::ranges::fill(bitmap, ~std::uint64_t{0}), Result<>();
    };
    send_options.max_downtime = {};
  }

  std::string listen() {
    if (!receiver) receiver.emplace(Receiver::listen(listen_at, receive_options).value());
    return receiver->address();
  }

  std::string start_receiving() {
    std::string address = listen();
    if (!receiving.valid()) {
      receiving = std::async(std::launch::async, [this] { return receiver->receive(destination); });
    }
    return address;
  }

  void run() {
    sent = send(source, detour(start_receiving()), send_options);
    if (sent.device.empty()) cancel_receiver.request_stop();  // No one is coming.
    received = receiving.get();
  }

  [[nodiscard]] testing::AssertionResult succeeds() {
    run();
    if (!completed(sent)) return completed(sent) << " (at the source)";
    return completed(received);
  }

  // What must hold after any failure that is not in doubt.
  [[nodiscard]] bool source_carries_on() const {
    return resumes_at_source == pauses && resumes_at_destination == 0;
  }

  Memory from{4 * kMiB};
  Memory to{4 * kMiB};
  Source source;
  Destination destination;
  std::vector<DestinationRegion> places;
  SendOptions send_options{usual_options()};
  Options receive_options = usual_options();
  std::string listen_at = kAnyPort;
  std::function<std::string(const std::string&)> detour = std::identity();
  std::stop_source cancel_sender;
  std::stop_source cancel_receiver;
  std::atomic<int> pauses = 0;
  std::atomic<int> resumes_at_source = 0;
  std::atomic<int> resumes_at_destination = 0;
  Report sent;
  Report received;
  std::optional<Receiver> receiver;
  std::future<Report> receiving;
};

template <class Base>
class WithPostcopy : public Base {
 protected:
  void SetUp() override {
    if (!kernel::has_userfaultfd()) GTEST_SKIP() << "the kernel forbids userfaultfd";
  }
};

}  // namespace verbena::test
