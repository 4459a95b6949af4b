#pragma once

#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

namespace verbena::device {

// A peer that can write this process's memory by itself.
class DirectWriter {
 public:
  virtual ~DirectWriter() = default;
  [[nodiscard]] virtual bool is_writing() const = 0;
  // Returns once the write that is under way has ended, or the peer has.
  virtual void wait_for_write() const = 0;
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

  void wait_for_all() {
    std::vector<std::shared_ptr<DirectWriter>> busy;
    {
      const std::scoped_lock lock(mutex_);
      for (const auto& [writer, owner] : writers_) {
        if (writer->is_writing()) busy.push_back(owner.lock());
      }
    }
    for (const auto& writer : busy) {
      if (writer) writer->wait_for_write();
    }
  }

 private:
  std::mutex mutex_;
  std::unordered_map<const DirectWriter*, std::weak_ptr<DirectWriter>> writers_;
};

}  // namespace verbena::device
