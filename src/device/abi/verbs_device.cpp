// libibverbs: the device, its port and its events.

#include <fcntl.h>

#include <string>

#include "base/unique_fd.hpp"
#include "device/abi/boundary.hpp"
#include "device/debug/fault_plan.hpp"
#include "device/debug/rnr_waits.hpp"
#include "device/verbs/device.hpp"
#include "device/verbs/queue_pair_handle.hpp"

#undef ibv_query_port

using namespace verbena::device;

namespace {

void check_device(const ibv_device* device) {
  require(device == Device::c(), ENODEV, "the device is not this library's");
}

ibv_gid_entry gid_entry(ibv_context* context, std::uint32_t port, std::uint32_t index) {
  objects::find<Context>(context);
  Device::check_port(port);
  const Gid gid = Device::instance().gid_at(index);
  return {std::bit_cast<ibv_gid>(gid), index, port, IBV_GID_TYPE_ROCE_V2,
          interface_with(to_address(gid))};
}

ibv_gid_entry sized_gid_entry(ibv_context* context, std::uint32_t port, std::uint32_t index,
                              std::uint32_t flags, std::size_t entry_size) {
  require(flags == 0 && entry_size >= sizeof(ibv_gid_entry), EINVAL, "a flag or the size is wrong");
  return gid_entry(context, port, index);
}

// It runs after the program's own exit handlers and destructors.
[[gnu::destructor]] void report_at_exit() {
  error_of([] {
    Device::on_exit();
    faults::Plan::report_at_exit();
    if (!is_checking()) return;
    RnrWaits::report_at_exit();
    if (const std::string living = objects::describe_living(); !living.empty()) {
      explain("exits without destroying ", living);
    }
    report_repeats_at_exit();
  });
}

}  // namespace

extern "C" {

ibv_device** ibv_get_device_list(int* count) {
  return null_on_error([count] {
    if (count != nullptr) *count = 1;
    return new ibv_device*[2]{Device::c(), nullptr};
  });
}

void ibv_free_device_list(ibv_device** list) { delete[] list; }

const char* ibv_get_device_name(ibv_device* device) {
  return null_on_error([device] { return given(device).name; });
}

__be64 ibv_get_device_guid(ibv_device* /*device*/) {
  return Device::attributes().orig_attr.node_guid;
}

// The kernel's index, which this device does not have.
int ibv_get_device_index(ibv_device* /*device*/) { return -1; }

ibv_context* ibv_open_device(ibv_device* device) {
  return null_on_error([device] {
    check_device(device);
    return open_context();
  });
}

int ibv_close_device(ibv_context* context) {
  return minus_one_on_error([context] { objects::destroy_context(context, Context::kKind); });
}

int ibv_query_device(ibv_context* context, ibv_device_attr* attributes) {
  return error_of([=] {
    objects::find<Context>(context);
    given(attributes) = Device::attributes().orig_attr;
  });
}

// This is the older, shorter structure.
int ibv_query_port(ibv_context* context, std::uint8_t port, _compat_ibv_port_attr* attributes) {
  return error_of([=] {
    objects::find<Context>(context);
    const ibv_port_attr whole = Device::port_attributes(port);
    std::memcpy(&given(reinterpret_cast<std::byte*>(attributes)), &whole,
                offsetof(ibv_port_attr, port_cap_flags2));
  });
}

int ibv_query_gid(ibv_context* context, std::uint8_t port, int index, ibv_gid* gid) {
  return minus_one_on_error([=] { given(gid) = gid_entry(context, port, index).gid; });
}

// Private to rdma-core, yet its tools import it.
int ibv_query_gid_type(ibv_context* context, std::uint8_t port, unsigned index, int* type) {
  constexpr int kRoceV2 = 1;
  return minus_one_on_error([=] {
    gid_entry(context, port, index);
    given(type) = kRoceV2;
  });
}

// NOLINTBEGIN(bugprone-reserved-identifier): the ABI's names.
int _ibv_query_gid_ex(ibv_context* context, std::uint32_t port, std::uint32_t index,
                      ibv_gid_entry* entry, std::uint32_t flags, std::size_t entry_size) {
  return error_of([=] { given(entry) = sized_gid_entry(context, port, index, flags, entry_size); },
                  "ibv_query_gid_ex");
}

ssize_t _ibv_query_gid_table(ibv_context* context, ibv_gid_entry* entries, std::size_t room,
                             std::uint32_t flags, std::size_t entry_size) {
  const auto fill = [=] {
    require(room >= kGidCount, EINVAL, "the table has room for fewer entries than the port has");
    auto* next = &given(reinterpret_cast<std::byte*>(entries));
    for (std::uint32_t index = 0; index < kGidCount; ++index, next += entry_size) {
      const ibv_gid_entry entry = sized_gid_entry(context, limits::kPort, index, flags, entry_size);
      std::memcpy(next, &entry, sizeof entry);
    }
  };
  const int error = error_of(fill, "ibv_query_gid_table");
  return error != 0 ? -error : kGidCount;
}
// NOLINTEND(bugprone-reserved-identifier)

int ibv_query_pkey(ibv_context* /*context*/, std::uint8_t port, int index, __be16* key) {
  return minus_one_on_error([=] {
    Device::check_port(port);
    require(index == 0, EINVAL, "the only P_Key is at index 0");
    given(key) = kDefaultPartition;
  });
}

int ibv_get_pkey_index(ibv_context* /*context*/, std::uint8_t port, __be16 key) {
  return minus_one_on_error([=] {
    Device::check_port(port);
    require(key == kDefaultPartition, ENOENT, "the port has no such P_Key");
  });
}

int ibv_get_async_event(ibv_context* context, ibv_async_event* event) {
  return wait_for_event(
      [=] { return given(event), objects::find<Context>(context)->c()->async_fd; },
      [=] {
        const auto taken = objects::find<Context>(context)->take_event();
        if (taken) *event = *taken;
        return taken.has_value();
      });
}

// Its object may be waiting in its destruction, and so is no longer registered.
void ibv_ack_async_event(ibv_async_event* event) {
  error_of([event] {
    const ibv_event_type type = given(event).event_type;
    if (type == IBV_EVENT_CQ_ERR) {
      CompletionQueue::of(event->element.cq).async_events().held().acknowledge(1);
    } else if (type == IBV_EVENT_SRQ_LIMIT_REACHED) {
      static_cast<SharedReceiveQueue*>(event->element.srq)->async_events().held().acknowledge(1);
    } else if (is_about_queue_pair(type)) {
      QueuePairHandle::of(event->element.qp).async_events().held().acknowledge(1);
    }
  });
}

// Nothing is pinned, so a fork needs no preparation.
int ibv_fork_init() { return 0; }
ibv_fork_status ibv_is_fork_initialized() { return IBV_FORK_UNNEEDED; }
int ibv_dontfork_range(void* /*base*/, std::size_t /*size*/) { return 0; }
int ibv_dofork_range(void* /*base*/, std::size_t /*size*/) { return 0; }

const char* ibv_get_sysfs_path() { return "/sys"; }

int ibv_read_sysfs_file(const char* folder, const char* name, char* text, std::size_t room) {
  int length = -1;
  error_of([&] {
    const std::string path = std::string(&given(folder)) + "/" + &given(name);
    const verbena::UniqueFd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
    // Not a refusal to be explained: correct programs look for files that a device may lack.
    if (!file) return errno;
    std::size_t size = checked(read(file.get(), text, room), "cannot read the file");
    if (size != 0 && text[size - 1] == '\n') --size;
    require(size < room, ERANGE, "the text does not fit");
    text[size] = '\0';
    length = static_cast<int>(size);
    return 0;
  });
  return length;
}

}  // extern "C"
