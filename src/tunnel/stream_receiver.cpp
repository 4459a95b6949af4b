#include "tunnel/stream_receiver.hpp"

#include <unistd.h>

#include <fmt/format.h>

#include "base/text.hpp"
#include "base/try.hpp"

namespace verbena::tunnel {

Expected<> StreamReceiver::take(Chunk chunk) {
  const Chunk* last = arrivals_.empty() ? nullptr : &arrivals_.back().chunk;
  // After a break, the first may have been written in part.
  const bool is_next = last != nullptr
                           ? last->size() != 0 && chunk.position == last->end()
                           : chunk.position <= bytes_written_ && bytes_written_ < chunk.end();
  if (!is_next || has_written_all_ || arrivals_.size() == kMaxChunksInFlight ||
      (end_.output < 0 && chunk.size() != 0)) {
    return violation("bytes out of turn");
  }
  if (chunk.position + chunk.size() > end_.most_output) {
    return fail(ErrorCode::kRefused,
                fmt::format("the stream is longer than the receiver's `max_size` of {}",
                            size_text(end_.most_output)));
  }
  arrivals_.push_back({std::move(chunk)});
  return {};
}

Expected<> StreamReceiver::advance(session::ConnectionGroup& connections, Wait& wait) {
  const std::uint64_t reads_done = connections.reads_done();
  const std::size_t before = arrivals_.size();
  VERBENA_TRY(start_reads(connections, reads_done));
  while (arrivals_begun_ != 0 && output_health_ && VERBENA_TRY(deliver_oldest(reads_done, wait))) {
    if (const auto& remote = arrivals_.front().chunk.remote) {
      bytes_saved_ += remote->saved;
      buffer_.release_oldest();
    }
    arrivals_.pop_front();
    --arrivals_begun_;
    VERBENA_TRY(start_reads(connections, reads_done));
  }
  // A queue of acknowledgements would only grow stale, and the next arrival brings a newer one.
  const bool can_wait = connections.backlog() != 0 && !arrivals_.empty() && output_health_;
  if (arrivals_.size() != before && !can_wait) connections.send(encode(ack()));
  return {};
}

Expected<> StreamReceiver::start_reads(session::ConnectionGroup& connections,
                                       std::uint64_t reads_done) {
  for (; arrivals_begun_ < arrivals_.size(); ++arrivals_begun_) {
    Arrival& arrival = arrivals_[arrivals_begun_];
    const std::optional<Chunk::Remote>& remote = arrival.chunk.remote;
    if (!remote) continue;
    VERBENA_TRY(buffer_.attach(connections.domain()));
    if (!connections.control().is_local()) buffer_.grow_to(path_.window());
    if (reads_posted_ - reads_done == rdma::MessageChannel::kMaxReads ||
        !buffer_.has_room(remote->encoded_size())) {
      break;
    }
    arrival.fetched = buffer_.take(remote->encoded_size());
    arrival.read = ++reads_posted_;
    arrival.ticket = path_.begin(Clock::now());
    const auto address = reinterpret_cast<std::uintptr_t>(arrival.fetched.data());
    connections.read(arrival.fetched, buffer_.registration_of(address).lkey,
                     {remote->address, remote->rkey});
  }
  return {};
}

Expected<bool> StreamReceiver::deliver_oldest(std::uint64_t reads_done, Wait& wait) {
  Arrival& arrival = arrivals_.front();
  const Chunk& chunk = arrival.chunk;
  if (chunk.size() == 0) {
    output_health_ = end_.on_output_end();
    return has_written_all_ = output_health_.has_value();
  }
  if (arrival.read > reads_done) return false;
  if (arrival.plain.empty()) VERBENA_TRY(decode(arrival));
  return write_rest(arrival.plain.subspan(bytes_written_ - chunk.position), chunk, wait);
}

Expected<> StreamReceiver::decode(Arrival& arrival) {
  const Chunk& chunk = arrival.chunk;
  if (!chunk.remote) return arrival.plain = chunk.bytes, Expected<>();
  path_.end(arrival.ticket, arrival.fetched.size(), Clock::now());
  VERBENA_TRY(cipher_.open(chunk.position, arrival.fetched, chunk.remote->tag));
  if (chunk.remote->saved == 0) return arrival.plain = arrival.fetched, Expected<>();
  decompressed_.resize(kMaxChunk);
  const std::span<std::byte> space = std::span(decompressed_).first(chunk.size());
  VERBENA_TRY(decompressor_.decompress(arrival.fetched, space));
  arrival.plain = space;
  return {};
}

bool StreamReceiver::write_rest(std::span<const std::byte> rest, const Chunk& chunk, Wait& wait) {
  while (!rest.empty() && !wait.is_before(not_before_)) {
    const ssize_t size =
        write(end_.output, rest.data(), std::min(rest.size(), traffic_.longest_step()));
    if (size < 0 && (errno == EAGAIN || errno == EINTR)) {
      wait.descriptors.push_back({end_.output, POLLOUT});
      break;
    }
    if (size < 0) {
      has_seen_reset_ = errno == ECONNRESET;
      output_health_ = Expected<>(fail(
          ErrorCode::kApplication, fmt::format("cannot write to {}: {}", end_.name, error_text())));
      break;
    }
    bytes_written_ += size;
    rest = rest.subspan(size);
    not_before_ = traffic_.add(
        size, chunk.remote ? size * chunk.remote->encoded_size() / chunk.size() : size);
  }
  return rest.empty();
}

void StreamReceiver::detach() {
  buffer_.detach();
  buffer_.release_all();
  arrivals_.clear();
  arrivals_begun_ = reads_posted_ = 0;
}

}  // namespace verbena::tunnel
