#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "rdma/connection_manager.hpp"
#include "rdma/protection_domain.hpp"
#include "rdma/waiter.hpp"

namespace verbena::rdma {

enum class Queue { kSend, kReceive };

// A reliable connection: one queue pair, with a completion queue for each direction.
//
// Setting it up, and its state, belong to the thread that polls the manager. Posting, polling and
// arming may be left to one other thread.
class Connection {
 public:
  // The active end: `towards`, `create_queues`, `connect`.
  static Expected<std::unique_ptr<Connection>> towards(ConnectionManager& manager,
                                                       const SocketAddress& peer,
                                                       const Waiter& waiter, Time deadline);
  // It also fails when `partner` is closed: the listener may still be there, but no longer answer.
  Expected<> connect(std::span<const std::byte> private_data, const Waiter& waiter, Time deadline,
                     const Connection* partner = nullptr);
  // The private data with which a listener accepted, or refused with ErrorCode::kRefused.
  [[nodiscard]] std::span<const std::byte> answer() const { return answer_; }

  // The passive end: `adopt`, `create_queues`, `accept`; later `is_established` turns true.
  static std::unique_ptr<Connection> adopt(ConnectionManager& manager, Request request);
  Expected<> accept(std::span<const std::byte> private_data = {});
  // For the passive end: from now on, that manager is the one to poll.
  Expected<> move_to(const ConnectionManager& manager) { return manager.take_over(*id_); }

  // Otherwise only the passive end issues READs. Both ends must call it before they are connected.
  void let_active_end_read(std::uint8_t depth) { active_read_depth_ = depth; }

  // With no `domain`, a new one is opened. Depths are cut to what the device allows.
  Expected<> create_queues(std::shared_ptr<ProtectionDomain> domain, std::uint32_t send_depth,
                           std::uint32_t receive_depth);

  Connection(ConnectionManager& manager, Owned<rdma_cm_id> id, const SocketAddress& peer);
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection();

  void handle_event(const rdma_cm_event& event);
  [[nodiscard]] bool is_established() const { return state_ == State::kEstablished; }
  [[nodiscard]] bool is_closed() const { return state_ == State::kClosed; }

  [[nodiscard]] const SocketAddress& peer() const { return peer_; }
  [[nodiscard]] const std::shared_ptr<ProtectionDomain>& domain() const { return domain_; }
  [[nodiscard]] std::uint32_t send_depth() const { return send_depth_; }
  // Whether it goes through shared memory to a process on this host.
  [[nodiscard]] bool is_local() const;
  // As `Report::link`.
  [[nodiscard]] std::string link() const;

  Expected<> post(ibv_send_wr& requests);
  Expected<> post(ibv_recv_wr& requests);
  // Fills the front of `space` with completions, failed ones too.
  Expected<std::span<ibv_wc>> poll(Queue queue, std::span<ibv_wc> space);
  [[nodiscard]] Expected<> check(const ibv_wc& completion) const;

  // Makes the queue's next completion turn `completion_fd` readable. Poll once more afterwards.
  void arm(Queue queue);
  [[nodiscard]] int completion_fd() const { return notifications_->fd; }
  void clear_notifications();

 private:
  enum class State { kNew, kAddressResolved, kRouteResolved, kEstablished, kClosed };

  Expected<> await(State wanted, const Waiter& waiter, Time deadline,
                   const Connection* partner = nullptr);
  [[nodiscard]] bool is_from_listener(const rdma_cm_event& rejection) const;
  [[nodiscard]] Failure unreachable(int error) const;
  [[nodiscard]] rdma_conn_param parameters(std::span<const std::byte> private_data) const;
  [[nodiscard]] ibv_cq* completions(Queue queue) const;

  ConnectionManager& manager_;
  const Library& library_;
  const SocketAddress peer_;
  State state_ = State::kNew;
  bool was_joined_ = false;  // Accepted or established, so there is something to disconnect.
  Failure why_closed_;
  std::vector<std::byte> request_;  // The private data of each.
  std::vector<std::byte> answer_;
  std::uint8_t peer_reads_served_ = UINT8_MAX;
  std::uint8_t peer_reads_issued_ = 0;
  std::uint8_t active_read_depth_ = 0;
  std::uint32_t send_depth_ = 0;

  // Members die bottom-up, so each goes before what it uses.
  std::optional<OwnPins> pinned_queues_;
  Owned<rdma_cm_id> id_;
  std::shared_ptr<ProtectionDomain> domain_;
  Owned<ibv_comp_channel> notifications_;
  Owned<ibv_cq> sent_;
  Owned<ibv_cq> received_;
  Owned<rdma_cm_id, void> queue_pair_;
};

}  // namespace verbena::rdma
