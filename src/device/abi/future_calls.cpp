#include "device/abi/future_calls.hpp"

#include <dlfcn.h>
#include <malloc.h>

#include <algorithm>
#include <array>
#include <span>
#include <utility>

#include "device/abi/boundary.hpp"

// Some calls fail with an error number and others with a null pointer, and only the real library
// knows which is which. It has a table of failing operations, for what a provider leaves out. So
// each of our entries passes the call to the same entry there. That takes a private function, which
// is left alone until a program does make such a call.

namespace verbena::device {
namespace {

using Word = std::uintptr_t;
using AnyOperation = Word (*)(Word, Word, Word, Word, Word, Word);

constexpr std::size_t kEntries = 256;  // rdma-core 65 has about 100.

struct RealTable {
  RealTable() {
    // dlopen would give the device itself.
    void* library = dlmopen(LM_ID_BASE, "libibverbs.so.1", RTLD_LAZY | RTLD_NOLOAD);
    void* make = library != nullptr ? dlsym(library, "_verbs_init_and_alloc_context") : nullptr;
    if (make == nullptr || dladdr(make, &module) == 0) return;
    using Make = void**(void* device, int fd, std::size_t size, void* offset, int driver);
    made = reinterpret_cast<Make*>(make)(device.data(), -1, sizeof device, nullptr, 0);
    if (made == nullptr) return;

    // That structure grows at its front, and ends with the ibv_context, which names the device.
    void** const end = made + device.size();
    void** const context = std::find(made, end, device.data());
    const verbs_context* verbs =
        context != end ? verbs_get_ctx(reinterpret_cast<ibv_context*>(context)) : nullptr;
    if (verbs == nullptr) return;
    entries = {reinterpret_cast<void**>(verbs->priv),
               malloc_usable_size(verbs->priv) / sizeof(void*)};
  }

  // Null unless the entry is a function of that library.
  [[nodiscard]] AnyOperation at(std::size_t index) const {
    Dl_info owner{};
    const bool is_code = index < entries.size() && dladdr(entries[index], &owner) != 0 &&
                         owner.dli_fbase == module.dli_fbase;
    return is_code ? reinterpret_cast<AnyOperation>(entries[index]) : nullptr;
  }

  std::array<Word, 1024> device{};  // The library counts its users in there.
  Dl_info module{};
  void** made = nullptr;
  std::span<void*> entries;
};

[[gnu::noinline]] Word fail_as_entry(Word a, Word b, Word c, Word d, Word e, Word f,
                                     std::size_t index) {
  AnyOperation real = nullptr;
  error_of([&] {
    explain("the program makes a call of libibverbs that is newer than the device, and fails");
    real = per_process<RealTable>().at(index);
  });
  errno = EOPNOTSUPP;
  return real != nullptr ? real(a, b, c, d, e, f) : EOPNOTSUPP;
}

template <std::size_t... Index>
constexpr std::array<AnyOperation, kEntries> make_entries(std::index_sequence<Index...>) {
  return {[](Word a, Word b, Word c, Word d, Word e, Word f) {
    return fail_as_entry(a, b, c, d, e, f, Index);
  }...};
}

}  // namespace

verbs_ex_private* table_for_future_calls() {
  // Writable, since the library keeps some flags in front of the operations.
  static constinit auto table = make_entries(std::make_index_sequence<kEntries>());
  return reinterpret_cast<verbs_ex_private*>(table.data());
}

}  // namespace verbena::device
