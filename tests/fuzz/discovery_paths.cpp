// Paths that a program passes to the discovery preload.

#include <fcntl.h>

#include <filesystem>

#include "device/discovery/tree.hpp"
#include "fuzz/target.hpp"

namespace verbena::fuzz::discovery_paths {
namespace {

using discovery::Place;

bool run(View input) {
  const std::string path(reinterpret_cast<const char*>(input.data()), input.size());
  Place place;
  if (!discovery::may_be_in_tree(path.c_str()) ||
      !discovery::find_in_tree(AT_FDCWD, path.c_str(), true, place)) {
    return false;
  }
  std::error_code error;
  const std::string real = std::filesystem::canonical(place.real.c_str(), error);
  if (error || place.kind != Place::Kind::kEntry) return false;
  require(real.ends_with("/sysroot" + std::string(place.shown.view())),
          "an entry is where it is said to be, inside the tree");
  return true;
}

std::vector<Bytes> seeds() {
  std::vector<Bytes> all;
  for (const std::string_view text :
       {"/sys/class/infiniband/verbena0/device/../infiniband/./verbena0/ports//1",
        "/dev/infiniband/rdma_cm",
        "/sys/class/infiniband_verbs/uverbs_verbena0/../../../../class"}) {
    append(all.emplace_back(), std::as_bytes(std::span(text)));
  }
  return all;
}

const bool is_added = add_target("discovery_paths", {run, seeds});

}  // namespace
}  // namespace verbena::fuzz::discovery_paths
