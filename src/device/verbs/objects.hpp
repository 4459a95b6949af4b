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

  // Whether something other than a registered object still needs this one.
  [[nodiscard]] virtual bool is_busy() const { return false; }
  // The program has destroyed it. Whatever still shares it must leave the program alone.
  virtual void retire() {}
  virtual void wait_for_acknowledgements() {}
};

namespace objects {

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
// Such as "2 ibv_mr, 1 ibv_pd"; empty if the program has destroyed all that this process made.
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
