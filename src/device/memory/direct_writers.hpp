#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

namespace verbena::device {

// Addresses in this process; all of them by default.
struct AddressRange {
  std::uint64_t start = 0;
  std::uint64_t length = UINT64_MAX;

  [[nodiscard]] bool overlaps(const AddressRange& other) const {
    return other.start < start ? start - other.start < other.length : other.start - start < length;
  }
};

// A peer that can write this process's memory by itself.
class DirectWriter {
 public:
  virtual ~DirectWriter() = default;
  [[nodiscard]] virtual bool is_writing() const = 0;
  // Returns once no write to the range that the peer has already checked can land any more.
  virtual void cancel_writes(const AddressRange& range) const = 0;
};

class DirectWriters {
 public:
  void add(const std::shared_ptr<DirectWriter>& writer) {
    const std::scoped_lock lock(mutex_);
    writers_.emplace(writer.get(), writer);
  }

  void remove(const DirectWriter* writer) {
    const std::scoped_lock lock(mutex_);
    writers_.erase(writer);
  }

  void cancel_writes(const AddressRange& range) {
    std::vector<std::shared_ptr<DirectWriter>> busy;
    {
      const std::scoped_lock lock(mutex_);
      for (const auto& [writer, owner] : writers_) {
        if (writer->is_writing()) busy.push_back(owner.lock());
      }
    }
    for (const auto& writer : busy) {
      if (writer) writer->cancel_writes(range);
    }
  }

 private:
  std::mutex mutex_;
  std::unordered_map<const DirectWriter*, std::weak_ptr<DirectWriter>> writers_;
};

}  // namespace verbena::device
