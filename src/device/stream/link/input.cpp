#include "device/stream/link/input.hpp"

namespace verbena::device {
namespace {

// With its header. Zero unless that is there, and is a short frame's.
std::size_t size_of_first_frame(Bytes bytes) {
  const auto header = wire::take<wire::Header>(bytes);
  return header && !wire::is_data(header->kind()) ? sizeof *header + header->size() : 0;
}

}  // namespace

std::optional<Input::Frame> Input::next() {
  if (data_left_ != 0) return Frame{data_kind_, {}};
  Bytes rest(bytes_ + begin_, end_ - begin_);
  const auto header = wire::take<wire::Header>(rest);
  if (!header) return std::nullopt;

  const bool is_data = wire::is_data(header->kind());
  const std::size_t size = header->size();
  if (is_data ? size == 0 || size > wire::kMaxDataBody : size > wire::kMaxBody) {
    error_ = EPROTO;
    return std::nullopt;
  }
  if (is_data) {
    begin_ += sizeof *header;
    data_kind_ = header->kind();
    data_left_ = size;
    expects_long_data_ = size > kCapacity;
    return Frame{data_kind_, {}};
  }
  if (rest.size() < size) return std::nullopt;
  begin_ += sizeof *header + size;
  return Frame{header->kind(), rest.first(size)};
}

bool Input::fill() {
  give_back();
  if (error_ != 0) return false;
  if (begin_ != 0) std::memmove(buffer_.get(), buffer_.get() + begin_, end_ - begin_);
  end_ -= std::exchange(begin_, 0);
  // Whatever of a long body is read here must be copied a second time.
  std::size_t wanted = std::exchange(expects_long_data_, false) ? 128 : kCapacity;
  if (const Bytes lent = data_left_ == 0 ? stream_.peek() : Bytes(); !lent.empty()) {
    const std::size_t frame = size_of_first_frame(end_ != 0 ? Bytes(bytes_, end_) : lent);
    if (end_ == 0 && frame >= kWorthBorrowing && frame <= lent.size()) {
      bytes_ = lent.data();
      end_ = lent.size();
      is_dry_ = false;
      return true;
    }
    // Only this frame is copied, so that the next can be borrowed again.
    if (frame >= kWorthBorrowing && frame > end_) wanted = frame - end_;
  }
  const iovec room{buffer_.get() + end_, std::min(wanted, kCapacity - end_)};
  const std::size_t bytes = note(stream_.read({&room, 1}, Memory::kOwn));
  end_ += bytes;
  is_dry_ = bytes < room.iov_len;
  return bytes != 0;
}

void Input::give_back() {
  if (bytes_ == buffer_.get()) return;
  stream_.consume(note({begin_}));
  bytes_ = buffer_.get();
  begin_ = end_ = 0;
}

std::optional<std::size_t> Input::move_data(Pieces into) {
  if (has_buffered()) {
    const std::size_t size = std::min({end_ - begin_, data_left_, size_of(into)});
    if (!fault_in(into, size, true)) return std::nullopt;
    scatter({bytes_ + begin_, size}, into);
    begin_ += size;
    data_left_ -= size;
    return size;
  }
  give_back();
  const Transfer transfer = stream_.read(into, Memory::kProgram);
  if (transfer.error == EFAULT) return std::nullopt;
  data_left_ -= note(transfer);
  is_dry_ = transfer.bytes == 0;
  return transfer.bytes;
}

Bytes Input::take_buffered_data() {
  if (!has_buffered()) fill();
  const Bytes data(bytes_ + begin_, std::min(end_ - begin_, data_left_));
  begin_ += data.size();
  data_left_ -= data.size();
  return data;
}

std::size_t Input::note(const Transfer& transfer) {
  if (error_ == 0) error_ = transfer.error;
  bytes_read_ += transfer.bytes;
  return transfer.bytes;
}

}  // namespace verbena::device
