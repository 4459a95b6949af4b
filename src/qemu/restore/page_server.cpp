#include "qemu/restore/page_server.hpp"

#include "base/try.hpp"

namespace verbena::qemu {
namespace {

using memory::PageRun;

// A request waits behind one message at most, and QEMU places each page with a system call.
constexpr std::size_t kBackgroundMessage = 128 << 10;

}  // namespace

Expected<> PageServer::run() {
  Transport& transport = stream_.transport();
  while (true) {
    VERBENA_TRY(transport.await([&] { return transport.is_ready() || transport.has_replies(); }));
    VERBENA_TRY(replies_.listen());
    note_running();
    VERBENA_TRY(replies_.check_no_verdict());
    if (!transport.is_ready()) continue;
    if (replies_.requests().empty() && Clock::now() < stream_.next_turn()) {
      VERBENA_TRY(stream_.await_turn([&] { return transport.has_replies(); }));
      continue;
    }
    // A section for each message, since QEMU holds a lock for as long as one lasts.
    stream_.out().begin_section(Tag::kPart);
    const bool has_more = VERBENA_TRY(add_next_pages());
    stream_.out().end_section();
    if (!has_more) return finish();
    VERBENA_TRY(stream_.flush());
  }
}

Expected<bool> PageServer::add_next_pages() {
  const std::size_t empty = stream_.out().size();
  for (auto& requests = replies_.requests(); !requests.empty(); requests.pop_front()) {
    const auto [block, pages] = requests.front();
    if (stream_.sent(block).contains(pages)) continue;
    block_ = block;
    page_ = VERBENA_TRY(stream_.add_pages(block, pages, SIZE_MAX, /*is_requested=*/true));
  }
  if (stream_.out().size() != empty) return true;

  // The block in hand comes up twice: it may have been entered in the middle.
  for (std::size_t finished = 0; finished <= outline_.blocks.size(); ++finished) {
    const std::uint64_t end = outline_.pages_in(block_);
    page_ =
        VERBENA_TRY(stream_.add_pages(block_, PageRun::between(page_, end), kBackgroundMessage));
    if (page_ != end) return true;
    block_ = (block_ + 1) % outline_.blocks.size();
    page_ = 0;
  }
  return false;
}

Expected<> PageServer::finish() {
  VERBENA_TRY(stream_.guest().check_unchanged());
  stream_.out().begin_section(Tag::kEnd);
  stream_.out().end_section();
  stream_.out().put(Tag::kEof);
  return stream_.flush();
}

Expected<bool> PageServer::await_verdict() {
  Expected<bool> verdict = replies_.await_verdict();
  note_running();
  return verdict;
}

void PageServer::note_running() {
  if (on_running_ && replies_.has_answered(kDevicesLoaded)) std::exchange(on_running_, nullptr)();
}

}  // namespace verbena::qemu
