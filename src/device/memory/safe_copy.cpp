#include "device/memory/safe_copy.hpp"

#include <sys/mman.h>
#include <sys/syscall.h>

#include <mutex>
#include <vector>

#include "device/os/descriptors.hpp"
#include "device/os/errors.hpp"

// The calls are made with syscall(), past the sanitizers' wrappers: as on an adapter, the program
// may be writing to the memory.

namespace verbena::device {

// A file that the kernel can copy to, and that we then read. All of a process's links share it.
class SafeCopy::Scratch {
 public:
  static constexpr std::size_t kSize = 64 << 10;

  static std::shared_ptr<Scratch> get() {
    struct Current {
      std::mutex mutex;
      std::weak_ptr<Scratch> scratch;
    };
    auto& current = per_process<Current>();
    const std::scoped_lock lock(current.mutex);
    std::shared_ptr<Scratch> scratch = current.scratch.lock();
    if (!scratch) current.scratch = scratch = std::make_shared<Scratch>();
    return scratch;
  }

  // At most `kSize` bytes.
  bool copy(Pieces from, Pieces to) {
    const std::size_t size = size_of(to);
    const std::scoped_lock lock(mutex_);
    if (syscall(SYS_pwritev, file_.get(), from.data(), from.size(), 0, 0) !=
        static_cast<long>(size)) {
      return false;
    }
    scatter({mapping_.as<const std::byte>(), size}, to);
    return true;
  }

 private:
  const PrivateFd file_ = make_sealed_file(kSize);
  const SharedMapping mapping_{file_.get(), kSize, PROT_READ};
  std::mutex mutex_;  // Guards the file's contents.
};

bool SafeCopy::operator()(Pieces from, Pieces to) {
  if (!scratch_ && may_call_process_vm_) {
    const long size =
        syscall(SYS_process_vm_readv, gettid(), to.data(), to.size(), from.data(), from.size(), 0);
    if (size >= 0 || errno == EFAULT) return size == static_cast<long>(size_of(to));
  }
  return through_scratch(from, to);
}

bool SafeCopy::through_scratch(Pieces from, Pieces to) {
  try {
    if (!scratch_) scratch_ = Scratch::get();
  } catch (const VerbsError&) {
    // At the descriptor limit, only a change in the very moment of the copy is not caught.
    if (!fault_in(from, size_of(to), false)) return false;
    for_each_piece(to, SIZE_MAX, [&](std::byte* at, std::size_t size, std::size_t done) {
      std::vector<iovec> storage(from.size());
      gather(slice(from, done, done + size, storage), {at, size});
    });
    return true;
  }
  std::vector<iovec> storage(from.size() + to.size());
  const std::size_t size = size_of(to);
  for (std::size_t begin = 0; begin < size; begin += Scratch::kSize) {
    const std::size_t end = std::min(size, begin + Scratch::kSize);
    if (!scratch_->copy(slice(from, begin, end, std::span(storage).first(from.size())),
                        slice(to, begin, end, std::span(storage).last(to.size())))) {
      return false;
    }
  }
  return true;
}

}  // namespace verbena::device
