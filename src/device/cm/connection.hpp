#pragma once

#include <memory>
#include <optional>

#include "device/cm/cm_id.hpp"
#include "device/os/random.hpp"

namespace verbena::device::cm {

// The type of queue pair that can be connected to one of this type.
std::optional<ibv_qp_type> counterpart_of(unsigned type);

// One id's exchange with its peer, and what that does to its queue pair. The manager's lock guards
// it.
//
//   active    kIdle -> kRequesting -> (kAnswered, if the program drives the queue pair) -> kUp
//   passive   kIdle -> kRequested -> kAccepting -> kUp
//   either    kUp -> (kDisconnecting) -> kTimeWait -> kEnded;  any failure before kUp -> kEnded
//
// For datagrams the exchange only tells the active end a number, and ends with the answer.
class Connection final : public Watcher, public ExchangeHandler {
 public:
  explicit Connection(CmId& id) : id_(&id) {}

  void connect(const rdma_conn_param* wish);
  void establish();
  std::unique_ptr<Event> take_request(const Request& request, std::shared_ptr<Exchange> exchange);
  void accept(const rdma_conn_param* wish);
  void reject(std::uint16_t reason, Bytes private_data);
  // Whether a DISCONNECTED event is still to come.
  bool disconnect();
  // The id is being destroyed.
  void end();

  // Fills in what takes a queue pair to `attributes.qp_state`, and returns the mask.
  int describe(ibv_qp_attr& attributes) const;
  void drive(QueuePairHandle& queue_pair, ibv_qp_state goal) const;
  [[nodiscard]] bool is_up() const { return state_ == State::kUp; }
  [[nodiscard]] bool is_datagram() const { return id_->c()->qp_type == IBV_QPT_UD; }

  bool on_accept(const ConnParams& peer, Bytes private_data) override;
  bool on_reject(std::uint16_t reason, Bytes private_data) override;
  bool on_confirm() override;
  bool on_disconnect() override;
  void on_ended(int error) override;
  void on_wake() override;

 private:
  enum class State {
    kIdle,
    kRequesting,
    kAnswered,
    kRequested,
    kAccepting,
    kUp,
    kDisconnecting,
    kTimeWait,
    kEnded,
  };

  [[nodiscard]] ConnParams params_for(const rdma_conn_param* wish) const;
  [[nodiscard]] std::unique_ptr<Event> event_with_params(rdma_cm_event_type type, Bytes data,
                                                         std::uint8_t field_size) const;
  bool inject_fault();
  void note(std::string_view what) const;
  void send_request();
  void wake_after(Clock::duration delay);
  [[nodiscard]] Ends ends() const;
  [[nodiscard]] std::uint8_t retry_count() const;
  void come_up();
  void announce_established();
  void finish_lookup();
  void take_answer(Bytes private_data);
  void take_rejection(std::uint16_t reason, Bytes private_data);
  void fail(std::unique_ptr<Event> event);
  void stop_queue_pair() const;
  void close_exchange(bool was_announced);

  CmId* id_;  // Null once it has been destroyed.
  State state_ = State::kIdle;
  bool is_active_ = false;
  bool peer_gave_notice_ = false;
  std::shared_ptr<Exchange> exchange_;
  std::unique_ptr<Event> established_;            // Until the confirmation cannot be overtaken.
  std::optional<std::uint16_t> injected_reject_;  // The rejection that a fault has chosen.
  ConnParams own_{};
  std::optional<ConnParams> peer_;
  Gid own_gid_{};
  const std::uint32_t starting_psn_ = random_value<std::uint32_t>() >> 8;
  std::vector<std::byte> request_data_;
  Clock::time_point started_;
  Clock::time_point due_;
};

}  // namespace verbena::device::cm
