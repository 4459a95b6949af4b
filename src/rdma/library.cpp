#include "rdma/library.hpp"

#include <dlfcn.h>
#include <link.h>

#include <array>
#include <climits>
#include <cstdlib>
#include <filesystem>
#include <functional>
#include <mutex>
#include <optional>

#include <fmt/format.h>

#include "base/system_error.hpp"
#include "base/try.hpp"

namespace verbena::rdma {
namespace {

namespace fs = std::filesystem;

constexpr const char* kDeviceVariable = "VERBENA_DEVICE_LIBRARY";
constexpr const char* kDeviceFile = "verbena/libverbena-device.so";

// Fills in function pointers, and remembers one that it could not find.
struct Binder {
  void* handle;
  const char* missing = nullptr;

  template <class Function>
  void operator()(Function*& function, const char* name) {
    function = reinterpret_cast<Function*>(dlsym(handle, name));
    if (function == nullptr) missing = name;
  }
};

void bind_verbs(Binder& bind, Library& library) {
  bind(library.get_device_list, "ibv_get_device_list");
  bind(library.free_device_list, "ibv_free_device_list");
  bind(library.get_device_name, "ibv_get_device_name");
  bind(library.query_device, "ibv_query_device");
  bind(library.query_port, "ibv_query_port");
  bind(library.alloc_pd, "ibv_alloc_pd");
  bind(library.dealloc_pd, "ibv_dealloc_pd");
  bind(library.reg_mr, "ibv_reg_mr");
  bind(library.dereg_mr, "ibv_dereg_mr");
  bind(library.create_comp_channel, "ibv_create_comp_channel");
  bind(library.destroy_comp_channel, "ibv_destroy_comp_channel");
  bind(library.create_cq, "ibv_create_cq");
  bind(library.destroy_cq, "ibv_destroy_cq");
  bind(library.get_cq_event, "ibv_get_cq_event");
  bind(library.ack_cq_events, "ibv_ack_cq_events");
  bind(library.wc_status_str, "ibv_wc_status_str");
}

void bind_connection_manager(Binder& bind, Library& library) {
  bind(library.create_event_channel, "rdma_create_event_channel");
  bind(library.destroy_event_channel, "rdma_destroy_event_channel");
  bind(library.get_cm_event, "rdma_get_cm_event");
  bind(library.ack_cm_event, "rdma_ack_cm_event");
  bind(library.create_id, "rdma_create_id");
  bind(library.destroy_id, "rdma_destroy_id");
  bind(library.migrate_id, "rdma_migrate_id");
  bind(library.bind_addr, "rdma_bind_addr");
  bind(library.listen, "rdma_listen");
  bind(library.resolve_addr, "rdma_resolve_addr");
  bind(library.resolve_route, "rdma_resolve_route");
  bind(library.create_qp, "rdma_create_qp");
  bind(library.destroy_qp, "rdma_destroy_qp");
  bind(library.connect, "rdma_connect");
  bind(library.accept, "rdma_accept");
  bind(library.reject, "rdma_reject");
  bind(library.disconnect, "rdma_disconnect");
}

// The loader gives only text, which may be translated. Zero if it is no shortage.
int shortage_behind(std::string_view cause) {
  for (const int error : {EMFILE, ENFILE, ENOMEM}) {
    if (cause.ends_with(std::generic_category().message(error))) return error;
  }
  // It gives no reason for a mapping that fails.
  return has_memory_limit() && cause.find(" map ") != std::string_view::npos ? ENOMEM : 0;
}

// A look-up in librdmacm also searches libibverbs, on which it depends.
Expected<Library> open_library(const std::string& file, bool is_soft, std::string_view remedy) {
  Binder bind{dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL)};
  if (bind.handle == nullptr) {
    const std::string cause = dlerror();
    if (const int error = shortage_behind(cause)) {
      return fail(ErrorCode::kSystem, fmt::format("cannot load {}: {}", file, error_text(error)));
    }
    return fail(ErrorCode::kUnsupported, fmt::format("cannot load {}; {}", cause, remedy));
  }
  Library library{.is_soft = is_soft};
  bind_verbs(bind, library);
  bind_connection_manager(bind, library);
  if (bind.missing != nullptr) {
    return fail(ErrorCode::kUnsupported,
                fmt::format("{} lacks {}; {}", file, bind.missing, remedy));
  }
  return library;
}

// A failure is not kept, since a shortage may pass.
Expected<const Library*> open_once(std::optional<Library>& library,
                                   const std::function<Expected<Library>()>& open) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (!library) library = VERBENA_TRY(open());
  return &*library;
}

// Beside the shared library that holds this code, or else in the tree of the program.
std::vector<fs::path> places_to_look() {
  std::vector<fs::path> places;
  Dl_info ignored{};
  link_map* module = nullptr;
  std::array<char, PATH_MAX> folder{};
  if (dladdr1(reinterpret_cast<void*>(&soft_library_path), &ignored,
              reinterpret_cast<void**>(&module), RTLD_DL_LINKMAP) != 0 &&
      *module->l_name != '\0' && dlinfo(module, RTLD_DI_ORIGIN, folder.data()) == 0) {
    places.push_back(fs::path(folder.data()) / kDeviceFile);
  }
  std::error_code error;
  const fs::path prefix = fs::read_symlink("/proc/self/exe", error).parent_path().parent_path();
  for (const char* libraries : {"lib", VERBENA_INSTALL_LIBDIR}) {
    places.push_back(prefix / libraries / kDeviceFile);
  }
  return places;
}

}  // namespace

Expected<std::string> soft_library_path() {
  std::error_code error;
  if (const char* chosen = secure_getenv(kDeviceVariable); chosen != nullptr && *chosen != '\0') {
    const fs::path path = fs::canonical(chosen, error);
    if (!error) return path.string();
    return fail(ErrorCode::kUnsupported, fmt::format("cannot use {}={}: {}; correct or unset it",
                                                     kDeviceVariable, chosen, error.message()));
  }
  const std::vector<fs::path> places = places_to_look();
  for (const fs::path& place : places) {
    if (fs::exists(place, error)) return place.string();
  }
  return fail(ErrorCode::kUnsupported,
              fmt::format("Verbena's device is not at {}; set {} to its path",
                          places.front().string(), kDeviceVariable));
}

Expected<const Library*> system_library() {
  // The preload answers to that library's name, and must not be taken for an adapter.
  if (is_soft_device_preloaded()) {
    return fail(ErrorCode::kUnsupported,
                "the soft device is preloaded, and hides the system's; do without `verbena run`");
  }
  static std::optional<Library> library;
  return open_once(library, [] {
    return open_library("librdmacm.so.1", false, "install rdma-core, or use the soft device");
  });
}

Expected<const Library*> soft_library() {
  static std::optional<Library> library;
  return open_once(library, [] {
    return soft_library_path().and_then(
        [](const std::string& path) { return open_library(path, true, "reinstall Verbena"); });
  });
}

Expected<const Library*> roce_library() {
  static std::optional<Library> library;
  return open_once(library, [] {
    return soft_library_path().and_then([](const std::string& path) {
      return open_library(fs::path(path).replace_filename("libverbena-roce.so"), true,
                          "reinstall Verbena");
    });
  });
}

bool is_soft_device_preloaded() {
  Dl_info found{};
  const void* function = dlsym(RTLD_DEFAULT, "ibv_reg_mr");
  return function != nullptr && dladdr(function, &found) != 0 &&
         fs::path(found.dli_fname).filename() == fs::path(kDeviceFile).filename();
}

std::vector<std::string> device_names(const Library& library) {
  std::vector<std::string> names;
  ibv_device** devices = library.get_device_list(nullptr);
  if (devices == nullptr) return names;
  for (ibv_device** device = devices; *device != nullptr; ++device) {
    names.emplace_back(library.get_device_name(*device));
  }
  library.free_device_list(devices);
  return names;
}

}  // namespace verbena::rdma
