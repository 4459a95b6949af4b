#pragma once

#include "base/unique_fd.hpp"
#include "qemu/restore/transport.hpp"
#include "rdma/waiter.hpp"
#include "stats/stats.hpp"

namespace verbena::qemu {

// To a QEMU that waits with `-incoming unix:`. The return path is the socket's other direction.
class SocketTransport final : public Transport {
 public:
  SocketTransport(const rdma::Waiter& waiter, Stats& stats, Clock::duration timeout)
      : waiter_(waiter), stats_(stats), timeout_(timeout) {}

  Expected<> connect(const std::string& path);

  [[nodiscard]] bool is_ready() const override { return !is_full_; }
  Expected<> send(View bytes) override;
  [[nodiscard]] bool has_replies() const override { return !replies_.empty(); }
  Expected<Bytes> take_replies() override { return std::exchange(replies_, {}); }
  using Transport::await;
  Expected<> await(const Condition& is_done, Clock::duration patience) override;
  [[nodiscard]] Clock::duration timeout() const override { return timeout_; }
  void wake() const override { waiter_.wake(); }
  void ignore_cancel() override { heeds_cancel_ = false; }
  [[nodiscard]] std::uint64_t bytes_carried() const override { return bytes_carried_; }

 private:
  [[nodiscard]] pollfd events() const;
  void poll_socket();

  const rdma::Waiter& waiter_;
  Stats& stats_;
  const Clock::duration timeout_;
  UniqueFd socket_;
  Bytes replies_;
  bool is_full_ = false;
  bool is_closed_ = false;
  bool heeds_cancel_ = true;
  std::uint64_t bytes_carried_ = 0;
};

}  // namespace verbena::qemu
