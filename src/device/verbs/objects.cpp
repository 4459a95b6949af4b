#include "device/verbs/objects.hpp"

#include <algorithm>
#include <map>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "base/concat.hpp"
#include "device/os/diagnostics.hpp"
#include "device/os/errors.hpp"

namespace verbena::device {

std::string Object::name() const {
  return concat(kind_name_, " ", Hex{reinterpret_cast<std::uintptr_t>(pointer_)});
}

}  // namespace verbena::device

namespace verbena::device::objects {
namespace {

constexpr std::uint32_t kLastHandle = (1 << 24) - 1;
constexpr std::size_t kMostNames = 6;

thread_local Subject* current_subject = nullptr;

struct Record {
  Entry entry;
  std::uint32_t handle;
  std::vector<const void*> uses;
  std::size_t users = 0;
  Origin origin;
  bool is_programs = true;
};

// Guarded by ForkLock::kObjects. A child keeps its parent's, so that inherited contexts work.
struct Registry {
  std::unordered_map<const void*, Record> records;
  std::unordered_map<const Object::Kind*, std::uint32_t> counts;
  std::unordered_set<std::uint32_t> handles;
  std::uint32_t last_handle = 0;

  Record& find(const void* pointer, const Object::Kind& kind) {
    const auto found = records.find(pointer);
    if (found == records.end() || found->second.entry.kind != &kind) {
      refuse(EINVAL,
             concat(Hex{reinterpret_cast<std::uintptr_t>(pointer)}, " is no live ", kind.name));
    }
    Subject::note(pointer);
    Record& record = found->second;
    require(record.entry.handle == nullptr || *record.entry.handle == record.handle, ENOENT,
            "the object's handle was overwritten");
    return record;
  }

  [[nodiscard]] std::string describe(auto matches) const {
    std::map<std::string_view, std::size_t> found;
    std::map<std::uint32_t, const Object*> by_age;
    for (const auto& [pointer, record] : records) {
      if (!matches(record)) continue;
      ++found[record.entry.kind->name];
      by_age[record.handle] = record.entry.object.get();
    }
    if (found.empty()) return {};

    std::string text;
    for (const auto& [name, count] : found)
      text += concat(text.empty() ? "" : ", ", count, " ", name);
    std::size_t named = 0;
    for (const auto& [handle, object] : by_age) {
      if (named == kMostNames) return text + ", ...)";
      text += concat(named++ == 0 ? " (" : ", ", object->name());
    }
    return text + ")";
  }

  std::shared_ptr<Object> remove(const void* pointer) {
    Record record = std::move(records.extract(pointer).mapped());
    for (const void* used : record.uses) {
      if (const auto found = records.find(used); found != records.end()) --found->second.users;
    }
    --counts[record.entry.kind];
    handles.erase(record.handle);
    return record.entry.object;
  }
};

Registry& registry() {
  static Registry& instance = *new Registry;
  return instance;
}

std::unique_lock<std::mutex> lock_objects() {
  return std::unique_lock(fork_lock(ForkLock::kObjects));
}

}  // namespace

Subject::Subject() : outer_(std::exchange(current_subject, this)) {}

Subject::~Subject() { current_subject = outer_; }

void Subject::note(const void* pointer) {
  if (current_subject != nullptr && current_subject->pointer_ == nullptr) {
    current_subject->pointer_ = pointer;
  }
}

std::string Subject::name() const noexcept try {
  if (pointer_ == nullptr || !is_checking()) return {};
  const auto lock = lock_objects();
  const auto found = registry().records.find(pointer_);
  return found != registry().records.end() ? found->second.entry.object->name() : "";
} catch (const std::bad_alloc&) {
  return {};
}

void add(Entry entry, std::initializer_list<const void*> uses) {
  entry.object->set_name(*entry.kind, entry.pointer);
  const auto lock = lock_objects();
  Registry& all = registry();
  require(all.counts[entry.kind] < entry.kind->limit, ENOMEM, "too many objects of this kind");
  Record record{std::move(entry), 0, uses};
  std::erase(record.uses, nullptr);
  for (const void* used : record.uses) {
    require(all.records.contains(used), EINVAL, "an object that it uses was destroyed");
    const Record& other = all.records.at(used);
    require(other.uses.empty() || other.uses.front() == record.uses.front(), EINVAL,
            "an object that it uses belongs to another context");
  }

  do {
    all.last_handle = all.last_handle % kLastHandle + 1;
  } while (!all.handles.insert(all.last_handle).second);
  record.handle = all.last_handle;
  if (record.entry.handle != nullptr) *record.entry.handle = record.handle;
  for (const void* used : record.uses) ++all.records.at(used).users;
  ++all.counts[record.entry.kind];
  all.records.emplace(record.entry.pointer, std::move(record));
}

std::shared_ptr<Object> find(const void* pointer, const Object::Kind& kind) {
  const auto lock = lock_objects();
  return registry().find(pointer, kind).entry.object;
}

bool contains(const void* pointer) {
  const auto lock = lock_objects();
  return registry().records.contains(pointer);
}

void destroy(const void* pointer, const Object::Kind& kind) {
  auto lock = lock_objects();
  const Record& record = registry().find(pointer, kind);
  if (record.users != 0) {
    refuse(EBUSY,
           concat("it is still used by ", registry().describe([pointer](const Record& other) {
             return std::ranges::count(other.uses, pointer) != 0;
           })));
  }
  require(!record.entry.object->is_busy(), EBUSY,
          "a window, a multicast group or a queue pair still holds it");
  const auto object = registry().remove(pointer);
  lock.unlock();
  object->retire();
  object->wait_for_acknowledgements();
}

void destroy_context(const void* context, const Object::Kind& kind) {
  std::vector<std::shared_ptr<Object>> doomed;  // Users before what they use.
  auto lock = lock_objects();
  Registry& all = registry();
  while (all.find(context, kind).users != 0) {
    std::vector<const void*> unused;
    for (const auto& [pointer, record] : all.records) {
      const bool is_ours = !record.uses.empty() && record.uses.front() == context;
      if (is_ours && record.users == 0) unused.push_back(pointer);
    }
    for (const void* pointer : unused) doomed.push_back(all.remove(pointer));
  }
  doomed.push_back(all.remove(context));
  lock.unlock();
  for (const auto& object : doomed) object->retire();
}

void disown(const void* pointer) {
  const auto lock = lock_objects();
  registry().records.at(pointer).is_programs = false;
}

std::string describe_living() {
  // The program may be exiting from a signal handler, in the middle of a call.
  const std::unique_lock lock(fork_lock(ForkLock::kObjects), std::try_to_lock);
  if (!lock) return {};
  return registry().describe(
      [](const Record& record) { return record.is_programs && !record.origin.is_inherited(); });
}

void replace_use(const void* user, const void* before, const void* after) {
  const auto lock = lock_objects();
  auto& records = registry().records;
  ++records.at(after).users;
  --records.at(before).users;
  std::ranges::replace(records.at(user).uses, before, after);
}

}  // namespace verbena::device::objects
