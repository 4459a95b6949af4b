#include "device/stream/link/output.hpp"

namespace verbena::device {

std::byte* Output::extend(std::size_t size) {
  if (sent_ != 0 && end_ + size > buffer_.size()) {
    std::memmove(buffer_.data(), buffer_.data() + sent_, end_ - sent_);
    if (data_) data_->position -= sent_;
    end_ -= std::exchange(sent_, 0);
  }
  if (end_ + size > buffer_.size()) buffer_.resize(end_ + size);
  return buffer_.data() + std::exchange(end_, end_ + size);
}

std::span<std::byte> Output::add(wire::Kind kind, std::size_t size) {
  const auto header = wire::Header::of(kind, size);
  std::byte* frame = extend(sizeof header + size);
  std::memcpy(frame, &header, sizeof header);
  return {frame + sizeof header, size};
}

void Output::add_data(wire::Kind kind, SgeList sges, const Access& access, std::uint64_t offset,
                      std::size_t size) {
  const bool is_short = size <= wire::kMaxShortPayload;
  if (!is_short) align_next_body();
  const auto header = wire::Header::of(kind, size);
  std::memcpy(extend(sizeof header), &header, sizeof header);
  data_ = {kind, {}, sges.size(), access, offset, size, end_};
  std::ranges::copy(sges, data_->sges.begin());
  // Short ones are gathered, so that many leave in one system call.
  if (is_short) buffer_data(true);
}

// The kernel copies a write to the start of a page. If that puts page-aligned data a few bytes
// further into its page than it was, AMD's processors copy several times as slowly.
void Output::align_next_body() {
  const std::size_t before_body = end_ - sent_ + 2 * sizeof(wire::Header);
  std::ranges::fill(add(wire::Kind::kPadding, -before_body % kCacheLine), std::byte{});
}

bool Output::flush(ByteStream& stream) {
  bool moved_data = false;
  while (!is_empty()) {
    Transfer transfer;
    if (data_) {
      transfer = write_data(stream);
      moved_data = moved_data || transfer.bytes != 0;
    } else {
      const iovec rest{buffer_.data() + sent_, end_ - sent_};
      transfer = stream.write({&rest, 1}, Memory::kOwn);
      sent_ += transfer.bytes;
    }
    if (transfer.error == EFAULT && data_) {
      buffer_data(false);
    } else if (transfer.error != 0) {  // The reader closes the link, once it has read the rest.
      data_.reset();
      sent_ = end_;
    } else if (transfer.bytes == 0) {
      return moved_data;
    }
  }
  sent_ = end_ = 0;
  return moved_data;
}

void Output::flush_held(ByteStream& stream) {
  const iovec rest{buffer_.data() + sent_, end_ - sent_};
  if (!data_) sent_ += stream.write_held({&rest, 1}).bytes;
  flush(stream);
}

bool Output::add_data_to(KeyRefs& refs) const {
  return refs.add({data_->sges.data(), data_->sge_count}, data_->access, data_->offset,
                  data_->size);
}

Transfer Output::write_data(ByteStream& stream) {
  KeyRefs refs;
  const std::size_t before = data_->position - sent_;
  if (before != 0) refs.add_unregistered(buffer_.data() + sent_, before);
  if (!add_data_to(refs)) return {0, EFAULT};

  const Transfer transfer = stream.write(refs.pieces(), Memory::kProgram);
  const std::size_t of_buffer = std::min(transfer.bytes, before);
  sent_ += of_buffer;
  data_->offset += transfer.bytes - of_buffer;
  data_->size -= transfer.bytes - of_buffer;
  if (data_->size == 0) data_.reset();
  return transfer;
}

void Output::let_go(wire::Kind kind) {
  if (data_ && data_->kind == kind) buffer_data(true);
  fault_of(kind) = false;
}

void Output::buffer_data(bool is_readable) {
  const std::size_t later_frames = end_ - data_->position;
  extend(data_->size);
  const std::span body(buffer_.data() + data_->position, data_->size);
  std::memmove(body.data() + body.size(), body.data(), later_frames);

  KeyRefs refs;
  const iovec target{body.data(), body.size()};
  if (!is_readable || !add_data_to(refs) || !copy_(refs.pieces(), {&target, 1})) {
    std::ranges::fill(body, std::byte{});
    fault_of(data_->kind) = true;
  }
  data_.reset();
}

}  // namespace verbena::device
