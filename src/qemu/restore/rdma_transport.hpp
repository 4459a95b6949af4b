#pragma once

#include "qemu/rdma/peer.hpp"
#include "qemu/restore/hang_up.hpp"
#include "qemu/restore/transport.hpp"

namespace verbena::qemu {

// To a QEMU that waits with `-incoming rdma:`. It is ready when QEMU has read all and wants more.
class RdmaTransport final : public Transport {
 public:
  RdmaTransport(std::unique_ptr<rdma::ConnectionManager> manager, const rdma::Waiter& waiter,
                Stats& stats, const SendOptions& options)
      : manager_(std::move(manager)), waiter_(waiter), stats_(stats), options_(options) {}

  // For a lazy restore it also connects the return path.
  Expected<> connect(const SocketAddress& address);
  [[nodiscard]] Peer& peer() { return peer_; }
  [[nodiscard]] bool pins_all() const { return pins_all_; }
  // This object is then of no more use.
  HeldConnections release() { return {std::move(manager_), peer_.take_channels()}; }

  [[nodiscard]] bool is_ready() const override { return peer_.main().is_peer_ready(); }
  Expected<> send(View bytes) override;
  [[nodiscard]] bool has_replies() const override { return peer_.return_path().has_message(); }
  Expected<Bytes> take_replies() override;
  Expected<> ask_for_replies() override;
  using Transport::await;
  Expected<> await(const Condition& is_done, Clock::duration patience) override {
    return peer_.await(is_done, patience);
  }
  [[nodiscard]] Clock::duration timeout() const override { return peer_.timeout(); }
  void wake() const override { peer_.wake(); }
  void ignore_cancel() override { peer_.ignore_cancel(); }
  [[nodiscard]] std::uint64_t bytes_carried() const override { return peer_.bytes_carried(); }

 private:
  Expected<> add_channel(const SocketAddress& address,
                         std::shared_ptr<rdma::ProtectionDomain> domain,
                         std::chrono::milliseconds patience);

  std::unique_ptr<rdma::ConnectionManager> manager_;
  const rdma::Waiter& waiter_;
  Stats& stats_;
  const SendOptions& options_;
  bool pins_all_ = false;
  Peer peer_{*manager_, waiter_, stats_, options_.timeout};
};

}  // namespace verbena::qemu
