#pragma once

// The objects that the program holds. Each call that is not on the data path looks its arguments up
// here, so a wrong or stale pointer is refused rather than followed.

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <string>

#include "device/os/fork.hpp"

namespace verbena::device {

class Object {
 public:
  // Identifies a class of objects by its address.
  struct Kind {
    const char* name;
    std::uint32_t limit = UINT32_MAX;
  };

  Object() = default;
  Object(const Object&) = delete;
  Object& operator=(const Object&) = delete;
  virtual ~Object() = default;

  // For the user: its type and the pointer that the program has.
  [[nodiscard]] virtual std::string name() const;

  // Whether something other than a registered object still needs this one.
  [[nodiscard]] virtual bool is_busy() const { return false; }
  // The program has destroyed it. Whatever still shares it must leave the program alone.
  virtual void retire() {}
  virtual void wait_for_acknowledgements() {}

  // The registry calls this once, before any other thread knows the object.
  void set_name(const Kind& kind, const void* pointer) {
    kind_name_ = kind.name;
    pointer_ = pointer;
  }

 private:
  const char* kind_name_ = "object";
  const void* pointer_ = nullptr;
};

namespace objects {

// Remembers the first object that this thread looks up while it exists.
class Subject {
 public:
  Subject();
  Subject(const Subject&) = delete;
  Subject& operator=(const Subject&) = delete;
  ~Subject();

  static void note(const void* pointer);
  // Empty if there was none, or it is gone, or nobody is checking.
  [[nodiscard]] std::string name() const noexcept;

 private:
  Subject* const outer_;
  mutable const void* pointer_ = nullptr;
};

struct Entry {
  const void* pointer;  // The one that the program gets.
  std::uint32_t* handle;
  const Object::Kind* kind;
  std::shared_ptr<Object> object;
};

// Numbers the object and keeps it. What it uses cannot be destroyed meanwhile; the first of those
// is its context, and the others may be null.
void add(Entry entry, std::initializer_list<const void*> uses);
std::shared_ptr<Object> find(const void* pointer, const Object::Kind& kind);
bool contains(const void* pointer);
void destroy(const void* pointer, const Object::Kind& kind);
void destroy_context(const void* context, const Object::Kind& kind);
void replace_use(const void* user, const void* before, const void* after);
// For one that the device made for itself, and keeps.
void disown(const void* pointer);
// Their numbers by type, and the names of the first few. Empty if the program has destroyed all
// that this process made.
std::string describe_living();

// T has a `kKind`, and a `c()` that gives the C structure.
template <class T>
auto* add(const std::shared_ptr<T>& object, std::initializer_list<const void*> uses) {
  std::uint32_t* handle = nullptr;
  if constexpr (requires { object->c()->handle; }) handle = &object->c()->handle;
  try {
    add(Entry{object->c(), handle, &T::kKind, object}, uses);
  } catch (...) {
    object->retire();
    throw;
  }
  return object->c();
}

template <class T>
std::shared_ptr<T> find(const void* pointer) {
  return std::static_pointer_cast<T>(find(pointer, T::kKind));
}

template <class T>
std::shared_ptr<T> find_unless_null(const void* pointer) {
  return pointer == nullptr ? nullptr : find<T>(pointer);
}

template <class T>
void destroy(const void* pointer) {
  destroy(pointer, T::kKind);
}

}  // namespace objects
}  // namespace verbena::device
