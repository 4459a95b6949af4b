#include "device/debug/checker.hpp"

#include "device/debug/trace.hpp"
#include "device/os/diagnostics.hpp"
#include "device/verbs/names.hpp"
#include "device/verbs/queue_pair.hpp"

namespace verbena::device {
namespace {

std::string describe(const SendRequest& request) {
  std::string text = concat(name_of(request.opcode), " of ", request.length, " bytes");
  if (!request.is_send() && !request.is_local()) {
    text += concat(" at ", Hex{request.remote_address}, " with key ", Hex{request.rkey});
  }
  return concat(text, " (wr_id ", request.id, ")");
}

}  // namespace

std::unique_ptr<CheckHooks> make_check_hooks(QueuePair& owner) {
  const bool is_wanted = is_checking() || trace::is_on() || RunRecord::of_this_process() != nullptr;
  return is_wanted ? std::make_unique<Checker>(owner) : nullptr;
}

bool is_tracing() { return trace::is_on(); }

void trace_connection(std::string_view event, std::string_view detail) {
  trace::mark(trace::kProcessTrack, "connection", event, detail);
}

void trace_retransmission(std::uint32_t queue_pair, std::string_view detail) {
  trace::mark(queue_pair, "packet", "retransmission", detail);
}

void count_dropped_packet(std::uint64_t count) {
  if (RunRecord* record = RunRecord::of_this_process()) record->dropped_packets += count;
}

Checker::Checker(QueuePair& owner)
    : owner_(owner), name_(owner.name()), checks_(is_checking()), traces_(trace::is_on()) {
  trace::name_track(owner.number(), concat(name_, ", ", name_of(owner.setup().type)));
  if (record_ != nullptr) ++record_->queue_pairs;
}

std::string Checker::span_name(const SendRequest& request) const {
  return concat(name_, " ", name_of(request.opcode));
}

std::uint64_t Checker::span_number(std::uint32_t position) const {
  return std::uint64_t{owner_.number()} << 32 | position;
}

void Checker::on_posted(std::uint32_t position, const SendRequest& request) {
  if (traces_) trace::begin(span_name(request), span_number(position), describe(request));
  const bool is_signalled = owner_.setup().signals_all || request.has(IBV_SEND_SIGNALED);
  unsignalled_ = is_signalled ? 0 : unsignalled_ + 1;
  if (!checks_ || !request.is_send() || request.sges().empty()) return;
  const SgeList sges = request.sges();
  SendBuffer buffer{
      position, request.id, {sges.begin(), sges.end()}, digest_of(sges), is_signalled};
  const std::scoped_lock lock(mutex_);
  send_buffers_.push_back(std::move(buffer));
}

void Checker::on_refused(const ibv_send_wr& request, const PostError& failure) {
  const ibv_qp_cap& capacity = owner_.setup().capacity;
  std::string cause = failure.reason;
  if (failure.error == ENOMEM) {
    // Some programs fill the queue on purpose, and then poll.
    if (std::exchange(has_explained_full_queue_, true)) return;
    cause = unsignalled_ >= capacity.max_send_wr
                ? concat("all ", capacity.max_send_wr,
                         " places hold unsignalled requests, so none will ever be freed; set "
                         "IBV_SEND_SIGNALED on some")
                : concat("all ", capacity.max_send_wr,
                         " places are taken until a completion is polled (said once)");
  } else {
    cause += concat(" (state ", name_of(owner_.state()), ", ", name_of(owner_.setup().type),
                    ", num_sge ", request.num_sge, " of ", capacity.max_send_sge,
                    ", max_inline_data ", capacity.max_inline_data, ")");
  }
  explain("ibv_post_send gives ", error_name(failure.error), ": ", name_, ": ",
          name_of(request.opcode), " (wr_id ", request.wr_id, "): ", cause);
}

std::string Checker::own_cause(const SendRequest& request, ibv_wc_status status) const {
  switch (status) {
    case IBV_WC_LOC_LEN_ERR:
      if (request.is_atomic()) return "an atomic needs 8 bytes for its result";
      return concat("the longest message is ",
                    owner_.setup().type == IBV_QPT_UD ? limits::kDatagram : limits::kMessage);
    case IBV_WC_LOC_PROT_ERR:
      return why_refused(request.sges(),
                         {owner_.setup().domain, request.fetches() ? kLocalWrite : kLocalRead});
    case IBV_WC_MW_BIND_ERR:
      if (request.opcode == IBV_WR_LOCAL_INV) {
        return concat("the key ", Hex{request.immediate},
                      " is of no type 2 window that is bound here");
      }
      return "a bind needs a free window, a range inside a region of the same domain, "
             "IBV_ACCESS_MW_BIND there, and IBV_ACCESS_LOCAL_WRITE to grant writing";
    case IBV_WC_RNR_RETRY_EXC_ERR:
      return concat("the peer had no receive posted, and rnr_retry is ",
                    owner_.attributes().rnr_retry);
    case IBV_WC_RETRY_EXC_ERR:
      return concat("queue pair ", Hex{owner_.attributes().dest_qp_num},
                    " does not answer: its process is dead, stopped or out of reach, or it is "
                    "connected to another");
    default:
      return "the peer refused it; run that with --check too, to see why";
  }
}

void Checker::on_completed(std::uint32_t position, const SendRequest& request,
                           ibv_wc_status status) {
  if (traces_) trace::end(span_name(request), span_number(position), name_of(status));
  if (record_ != nullptr && status == IBV_WC_SUCCESS) {
    record_->operations.fetch_add(1, std::memory_order_relaxed);
    record_->bytes.fetch_add(request.length, std::memory_order_relaxed);
  }
  if (!checks_) return;
  if (status != IBV_WC_SUCCESS && status != IBV_WC_WR_FLUSH_ERR) {
    const std::string cause = std::exchange(cause_, {});
    explain(name_, ": ", describe(request), " ends with ", name_of(status), ": ",
            cause.empty() ? own_cause(request, status) : cause);
  }
  {
    const std::scoped_lock lock(mutex_);
    const auto buffer = std::ranges::find(send_buffers_, position, &SendBuffer::position);
    if (buffer == send_buffers_.end()) return;
    buffer->is_through = true;
    if (status != IBV_WC_SUCCESS) buffer->digest.reset();
  }
  // The program may learn of an unsignalled one's end in ways that we cannot see.
  verify_buffers(
      [](const SendBuffer& buffer) { return buffer.is_through && !buffer.is_signalled; });
}

void Checker::on_receive_posted(const ibv_recv_wr& request) {
  if (!traces_) return;
  trace::mark(owner_.number(), "request", "post receive",
              concat(size_of({request.sg_list, static_cast<std::size_t>(request.num_sge)}),
                     " bytes (wr_id ", request.wr_id, ")"));
}

void Checker::on_received(const ibv_wc& completion) {
  if (!traces_ && completion.status == IBV_WC_SUCCESS) return;
  const std::string outcome =
      concat("(wr_id ", completion.wr_id, ") ends with ", name_of(completion.status));
  trace::mark(owner_.number(), "completion", "receive",
              concat(completion.byte_len, " bytes ", outcome));
  if (completion.status != IBV_WC_SUCCESS && completion.status != IBV_WC_WR_FLUSH_ERR) {
    explain(name_, ": a receive ", outcome, ": ", std::exchange(cause_, {}));
  }
}

// The peer's answer tells a program that its SENDs are through, as their completions would.
void Checker::on_peer_request() {
  // Even those that are not yet through: an answer can pass the acknowledgement.
  verify_buffers([](const SendBuffer&) { return true; });
}

void Checker::on_polled(std::uint32_t places_freed) {
  verify_buffers([places_freed](const SendBuffer& buffer) {
    return static_cast<std::int32_t>(buffer.position - places_freed) < 0;
  });
}

void Checker::on_state_changed() {
  trace::mark(owner_.number(), "state", name_of(owner_.state()), "");
  if (owner_.state() != IBV_QPS_RESET) return;
  unsignalled_ = 0;
  const std::scoped_lock lock(mutex_);
  send_buffers_.clear();
}

std::optional<std::size_t> Checker::digest_of(SgeList sges) const {
  KeyRefs refs;
  if (!refs.add(sges, {owner_.setup().domain, kLocalRead}) ||
      !fault_in(refs.pieces(), size_of(sges), false)) {
    return std::nullopt;
  }
  std::size_t digest = 0;
  for (const iovec& piece : refs.pieces()) {
    digest = digest * 31 + std::hash<std::string_view>()(
                               {static_cast<const char*>(piece.iov_base), piece.iov_len});
  }
  return digest;
}

void Checker::verify_buffers(const std::function<bool(const SendBuffer&)>& is_due) {
  if (!checks_) return;
  const std::scoped_lock lock(mutex_);
  std::erase_if(send_buffers_, [&](const SendBuffer& buffer) {
    if (!is_due(buffer)) return false;
    if (buffer.digest && !has_explained_change_ &&
        digest_of(buffer.sges).value_or(*buffer.digest) != *buffer.digest) {
      has_explained_change_ = true;
      explain(name_, ": the ", size_of(buffer.sges), " bytes at ", Hex{buffer.sges[0].addr},
              " changed while their SEND (wr_id ", buffer.id,
              ") was outstanding; poll its completion first, or send them inline (said once)");
    }
    return true;
  });
}

}  // namespace verbena::device
