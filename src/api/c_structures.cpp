#include "api/c_structures.hpp"

#include <algorithm>
#include <cstring>

#include "base/try.hpp"

namespace verbena::c {
namespace {

// The two APIs number their enumerations alike.
static_assert(VERBENA_ERROR_APPLICATION == static_cast<int>(ErrorCode::kApplication) + 1);
static_assert(VERBENA_INCOMPLETE == static_cast<int>(Status::kIncomplete));
static_assert(VERBENA_DEVICE_SOFT == static_cast<int>(Device::kSoft));
static_assert(VERBENA_MODE_AUTO == static_cast<int>(Mode::kAuto));
static_assert(VERBENA_TRACKING_NONE == static_cast<int>(Tracking::kNone));
static_assert(VERBENA_SECURITY_ENCRYPTED == static_cast<int>(Security::kEncrypted));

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
  if (region.memory == nullptr && region.size != 0) return invalid("a region's memory is NULL");
  return std::span(static_cast<std::byte*>(region.memory), region.size);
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
    places[i].memory = VERBENA_TRY(memory_of(regions[i]));
    places[i].zeroed = regions[i].zeroed;
  }
  return places;
}

}  // namespace

Result<SendOptions> options_from(const verbena_options* given) {
  SendOptions options;
  if (given == nullptr) return options;
  const verbena_options wish = VERBENA_TRY(read(given, "verbena_options"));
  options.device = VERBENA_TRY(choice(wish.device, Device::kSoft, "device"));
  options.mode = VERBENA_TRY(choice(wish.mode, Mode::kAuto, "mode"));
  if (wish.key != nullptr && wish.key_file != nullptr)
    return invalid("set key or key_file, not both");
  if (wish.key != nullptr) options.key = VERBENA_TRY(Key::parse(wish.key));
  if (wish.key_file != nullptr) options.key = VERBENA_TRY(Key::load(wish.key_file));
  options.encrypt_pages = !wish.no_encryption;
  options.insecure = wish.insecure;
  options.pin_all = wish.pin_all;
  const auto set = []<class Time>(Time& time, std::uint64_t count) {
    if (count != 0) time = Time(std::min<std::uint64_t>(count, INT64_MAX));
  };
  set(options.timeout, wish.timeout_ms);
  set(options.max_downtime, wish.max_downtime_us);
  options.max_bandwidth = wish.max_bandwidth;
  options.verify = wish.verify != 0;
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
    const std::span<std::byte> memory = VERBENA_TRY(memory_of(region));
    source.regions.push_back({region.name != nullptr ? region.name : "", memory});
    next = reinterpret_cast<const verbena_region*>(reinterpret_cast<const std::byte*>(next) +
                                                   region.struct_size);
  }
  add_hooks(source, wish);
  return source;
}

Result<Destination> destination_from(const verbena_destination* given) {
  const verbena_destination wish = VERBENA_TRY(read(given, "verbena_destination"));
  if (wish.place == nullptr) return invalid("the destination's place is NULL");
  Destination destination{.place = std::bind_front(place, wish),
                          .touches_only_in_user_mode = wish.touches_only_in_user_mode};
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

verbena_code code_of(ErrorCode code) {
  return static_cast<verbena_code>(static_cast<int>(code) + 1);
}

verbena_report view_of(const Report& report) {
  return {.struct_size = sizeof(verbena_report),
          .status = static_cast<verbena_status>(report.status),
          .code = report.error ? code_of(report.error->code) : VERBENA_OK,
          .error = report.error ? report.error->message.c_str() : "",
          .mode = static_cast<verbena_mode>(report.mode),
          .security = static_cast<verbena_security>(report.security),
          .device = report.device.c_str(),
          .link = report.link.c_str(),
          .total_ns = static_cast<std::uint64_t>(report.total.count()),
          .downtime_ns = static_cast<std::uint64_t>(report.downtime.count()),
          .rounds = report.rounds,
          .reconnections = report.reconnections,
          .normal_pages = report.pages.normal,
          .zero_pages = report.pages.zero,
          .requested_pages = report.pages.requested,
          .missing_pages = report.pages.missing,
          .payload_bytes = report.bytes.payload,
          .control_bytes = report.bytes.control,
          .compared_pages = report.verification.compared,
          .mismatched_pages = report.verification.mismatched};
}

}  // namespace verbena::c
