#include "api/c_structures.hpp"

#include <algorithm>
#include <cstring>

#include "base/try.hpp"

namespace verbena::c {
namespace {

// The two APIs number their enumerations alike.
static_assert(VERBENA_DEVICE_SOFT == static_cast<int>(Device::kSoft));
static_assert(VERBENA_MODE_AUTO == static_cast<int>(Mode::kAuto));
static_assert(VERBENA_TRACKING_NONE == static_cast<int>(Tracking::kNone));

// The sizes of the first release, which never change. A structure must not end in padding, nor gain
// any: it could not be told from a field.
template <class Structure>
constexpr std::size_t kFirstSize = 0;
template <>
constexpr std::size_t kFirstSize<verbena_options> =
    offsetof(verbena_options, on_outage) + sizeof(void*);
template <>
constexpr std::size_t kFirstSize<verbena_region> =
    offsetof(verbena_region, size) + sizeof(std::uint64_t);
template <>
constexpr std::size_t kFirstSize<verbena_source> =
    offsetof(verbena_source, collect_dirty) + sizeof(void*);
template <>
constexpr std::size_t kFirstSize<verbena_destination> =
    offsetof(verbena_destination, resume) + sizeof(void*);
constexpr std::size_t kLargestStructure = 4096;

tl::unexpected<Error> invalid(std::string message) {
  return fail(ErrorCode::kInvalidArgument, std::move(message));
}

// An older program's structure is shorter, and its missing fields are zero. A newer one's is
// longer, and must ask for nothing that this release does not know.
template <class Structure>
Result<Structure> read(const Structure* given, const std::string& name) {
  if (given == nullptr) return invalid(name + " is NULL");
  const std::size_t size = given->struct_size;
  if (size < kFirstSize<Structure> || size > kLargestStructure) {
    return invalid("the struct_size of " + name + " is wrong; set it to the structure's sizeof");
  }
  const std::span bytes(reinterpret_cast<const std::byte*>(given), size);
  const std::size_t known = std::min(size, sizeof(Structure));
  if (std::ranges::any_of(bytes.subspan(known), [](std::byte it) { return it != std::byte{}; })) {
    return fail(ErrorCode::kUnsupported,
                name + " has a field set that this release of Verbena lacks; use a later one");
  }
  Structure copy{};
  std::memcpy(&copy, given, known);
  return copy;
}

// In C, an enumeration can hold any number.
template <class Enumeration>
Result<Enumeration> choice(const auto& given, Enumeration last, const std::string& name) {
  unsigned number = 0;
  static_assert(sizeof given == sizeof number);
  std::memcpy(&number, &given, sizeof number);
  if (number > static_cast<unsigned>(last)) return invalid(name + " has an unknown value");
  return static_cast<Enumeration>(number);
}

Result<> verdict_of(const char* message) {
  if (message == nullptr) return {};
  return fail(ErrorCode::kApplication, message);
}

void add_hooks(Options& options, const verbena_options& given) {
  if (given.on_progress != nullptr) {
    options.on_progress = [given](const Progress& now) {
      const verbena_progress progress{sizeof progress,
                                      now.is_postcopy,
                                      now.round,
                                      now.round_size,
                                      now.round_done,
                                      now.rate,
                                      now.dirty_rate,
                                      now.time_left ? now.time_left->count() : -1,
                                      static_cast<std::uint64_t>(now.elapsed.count()),
                                      now.payload};
      given.on_progress(given.user, &progress);
    };
  }
  if (given.on_log != nullptr) {
    options.on_log = [given](const std::string& line) { given.on_log(given.user, line.c_str()); };
  }
  if (given.on_outage != nullptr) {
    options.on_outage = [given](const Outage& outage) {
      const char* address =
          given.on_outage(given.user, outage.cause.message.c_str(), outage.missing_pages);
      return address != nullptr ? std::optional<std::string>(address) : std::nullopt;
    };
  }
}

void add_hooks(Source& source, const verbena_source& given) {
  if (given.pause != nullptr)
    source.pause = [given] { return verdict_of(given.pause(given.user)); };
  if (given.resume != nullptr) source.resume = std::bind_front(given.resume, given.user);
  if (given.throttle != nullptr) source.throttle = std::bind_front(given.throttle, given.user);
  if (given.save_state != nullptr) {
    source.save_state = [given]() -> Result<std::vector<std::byte>> {
      const void* bytes = nullptr;
      std::size_t size = 0;
      VERBENA_TRY(verdict_of(given.save_state(given.user, &bytes, &size)));
      if (bytes == nullptr && size != 0) return invalid("save_state gave a size, but no bytes");
      const auto* first = static_cast<const std::byte*>(bytes);
      return std::vector(first, first + size);
    };
  }
  if (given.collect_dirty != nullptr) {
    source.collect_dirty = [given](std::size_t region, std::span<std::uint64_t> bitmap) {
      return verdict_of(given.collect_dirty(given.user, region, bitmap.data(), bitmap.size()));
    };
  }
}

Result<std::span<std::byte>> memory_of(const verbena_region& region) {
  if (region.memory != nullptr)
    return std::span(static_cast<std::byte*>(region.memory), region.size);
  if (region.has_file != 0 || region.size == 0) return std::span<std::byte>();
  return invalid("a region's memory is NULL; set it, or set has_file and fd");
}

// Zero is a descriptor like any other, so a flag says whether one is meant.
Result<std::optional<int>> descriptor_of(std::uint32_t is_given, int fd, const std::string& name,
                                         const std::string& flag) {
  if (is_given == 0 && fd != 0 && fd != -1)
    return invalid(name + " is set, but " + flag + " is not; set both");
  if (is_given != 0 && fd < 0)
    return invalid(name + " is negative; give an open file, or clear " + flag);
  return is_given != 0 ? std::optional(fd) : std::nullopt;
}

Result<FileRange> file_of(const verbena_region& region) {
  const std::optional<int> fd =
      VERBENA_TRY(descriptor_of(region.has_file, region.fd, "a region's fd", "has_file"));
  return fd ? FileRange{*fd, region.file_offset, region.size} : FileRange{};
}

template <class Time>
Time time_or(std::uint64_t count, Time otherwise) {
  return count != 0 ? Time(std::min<std::uint64_t>(count, INT64_MAX)) : otherwise;
}

Result<std::vector<DestinationRegion>> place(const verbena_destination& given,
                                             std::span<const RegionInfo> wanted) {
  std::vector<verbena_region> regions(wanted.size());
  std::vector<verbena_region*> pointers(wanted.size());
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    regions[i] = {sizeof(verbena_region), wanted[i].name.c_str(), false, nullptr, wanted[i].size};
    pointers[i] = &regions[i];
  }
  VERBENA_TRY(verdict_of(given.place(given.user, pointers.data(), pointers.size())));
  std::vector<DestinationRegion> places(regions.size());
  for (std::size_t i = 0; i < regions.size(); ++i) {
    places[i].file = VERBENA_TRY(file_of(regions[i]));
    places[i].memory = VERBENA_TRY(memory_of(regions[i]));
    places[i].zeroed = regions[i].zeroed;
  }
  return places;
}

}  // namespace

std::chrono::microseconds max_downtime_from(std::uint64_t microseconds) {
  return time_or(microseconds, SendOptions().max_downtime);
}

Result<SendOptions> options_from(const verbena_options* given) {
  SendOptions options;
  if (given == nullptr) return options;
  const verbena_options wish = VERBENA_TRY(read(given, "verbena_options"));
  options.device = VERBENA_TRY(choice(wish.device, Device::kSoft, "device"));
  if (wish.link > VERBENA_LINK_ROCE) return invalid("link has an unknown value");
  options.link = wish.link == VERBENA_LINK_ROCE ? Link::kRoce : Link::kAuto;
  options.mode = VERBENA_TRY(choice(wish.mode, Mode::kAuto, "mode"));
  if (wish.key != nullptr && wish.key_file != nullptr)
    return invalid("set key or key_file, not both");
  if (wish.key != nullptr) options.key = VERBENA_TRY(Key::parse(wish.key));
  if (wish.key_file != nullptr) options.key = VERBENA_TRY(Key::load(wish.key_file));
  options.encrypt_pages = !wish.no_encryption;
  options.insecure = wish.insecure;
  options.pin_all = wish.pin_all;
  options.timeout = time_or(wish.timeout_ms, options.timeout);
  options.max_downtime = max_downtime_from(wish.max_downtime_us);
  options.max_bandwidth = wish.max_bandwidth;
  options.compress = wish.compress != 0;
  options.verify = wish.verify != 0;
  if (wish.steering != nullptr) {
    options.steering = wish.steering->steering;
    options.cancel = wish.steering->stop.get_token();
  }
  add_hooks(options, wish);
  return options;
}

Result<Source> source_from(const verbena_source* given) {
  const verbena_source wish = VERBENA_TRY(read(given, "verbena_source"));
  Source source{.writes_only_in_user_mode = wish.writes_only_in_user_mode,
                .reports_pinned_writes = wish.reports_pinned_writes != 0};
  source.tracking = VERBENA_TRY(choice(wish.tracking, Tracking::kNone, "tracking"));
  // The caller's elements may be of another size than ours.
  for (const verbena_region* next = wish.regions; source.regions.size() < wish.region_count;) {
    const verbena_region region = VERBENA_TRY(read(next, "verbena_region"));
    const FileRange file = VERBENA_TRY(file_of(region));
    const std::span<std::byte> memory = VERBENA_TRY(memory_of(region));
    source.regions.push_back({region.name != nullptr ? region.name : "", memory, file});
    next = reinterpret_cast<const verbena_region*>(reinterpret_cast<const std::byte*>(next) +
                                                   region.struct_size);
  }
  add_hooks(source, wish);
  return source;
}

Result<Destination> destination_from(const verbena_destination* given) {
  const verbena_destination wish = VERBENA_TRY(read(given, "verbena_destination"));
  const std::optional<int> qemu_fd = VERBENA_TRY(
      descriptor_of(wish.accepts_qemu, wish.qemu_fd, "the destination's qemu_fd", "accepts_qemu"));
  if (wish.place == nullptr && !qemu_fd) {
    return invalid("the destination's place is NULL; set it, or set accepts_qemu and qemu_fd");
  }
  Destination destination{.touches_only_in_user_mode = wish.touches_only_in_user_mode};
  if (wish.place != nullptr) destination.place = std::bind_front(place, wish);
  if (qemu_fd) destination.qemu = QemuFile{*qemu_fd};
  if (qemu_fd && wish.keep_qemu_file != nullptr) {
    destination.qemu->keep = [wish] { return verdict_of(wish.keep_qemu_file(wish.user)); };
  }
  if (wish.max_size != 0) destination.max_size = wish.max_size;
  if (wish.max_state_size != 0) destination.max_state_size = wish.max_state_size;
  if (wish.resume != nullptr) destination.resume = std::bind_front(wish.resume, wish.user);
  if (wish.load_state != nullptr) {
    destination.load_state = [wish](std::span<const std::byte> state) {
      return verdict_of(wish.load_state(wish.user, state.data(), state.size()));
    };
  }
  return destination;
}

}  // namespace verbena::c
