// The only file that sees nlohmann/json, which is slow to compile.

#include "cli/output/json.hpp"

#include <cmath>
#include <map>

#include <nlohmann/json.hpp>

namespace verbena::cli {
namespace {

using Json = nlohmann::ordered_json;

// Raised when a field goes or changes its meaning, not when one is added.
constexpr int kFormatVersion = 1;

double milliseconds(std::chrono::nanoseconds time) {
  return static_cast<double>(std::chrono::round<std::chrono::microseconds>(time).count()) / 1000;
}

Json latencies(const Faults& faults) {
  const auto microseconds = [](auto time) { return static_cast<double>(time.count()) / 1000; };
  Json histogram = Json::array();
  for (const Faults::Bucket& bucket : faults.histogram) {
    histogram.push_back({{"below", microseconds(bucket.below)}, {"count", bucket.count}});
  }
  return {{"p50", microseconds(faults.percentile(0.5))},
          {"p99", microseconds(faults.percentile(0.99))},
          {"histogram", histogram}};
}

Json text_or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

// Pure ASCII, so that no peer's text can steer a terminal.
std::string dump(const Json& json) {
  return json.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
}

}  // namespace

const char* name_of(Status status) {
  switch (status) {
    case Status::kCompleted:
      return "completed";
    case Status::kCancelled:
      return "cancelled";
    case Status::kInDoubt:
      return "in-doubt";
    case Status::kFailed:
    case Status::kIncomplete:
      break;
  }
  return "failed";
}

const char* name_of(Security security) {
  if (security == Security::kNone) return "none";
  return security == Security::kEncrypted ? "encrypted" : "authenticated";
}

std::string json_text(const Progress& progress) {
  const char* const phase = progress.is_postcopy ? "postcopy" : "precopy";
  return dump({{"version", kFormatVersion},
               {"phase", is_of_a_stream(progress) ? "stream" : phase},
               {"elapsed_ms", milliseconds(progress.elapsed)},
               {"payload", progress.payload},
               {"round", progress.round},
               {"round_size", progress.round_size},
               {"round_done", progress.round_done},
               {"rate", std::llround(progress.rate)},
               {"dirty_rate", std::llround(progress.dirty_rate)},
               {"time_left_ms", progress.time_left ? Json(progress.time_left->count()) : Json()}});
}

std::string last_update_text(const Report& report) {
  return dump({{"version", kFormatVersion},
               {"phase", "ended"},
               {"elapsed_ms", milliseconds(report.total)},
               {"payload", report.bytes.payload},
               {"round", report.rounds},
               {"status", name_of(report.status)}});
}

std::string json_text(const Outcome& outcome) {
  const Report& report = outcome.report;
  Json json{
      {"version", kFormatVersion},
      {"status", name_of(report.status)},
      {"error", report.error ? Json(report.error->message) : Json()},
      {"protocol", report.protocol == Protocol::kQemu ? "qemu" : "verbena"},
      {"security", name_of(report.security)},
      {"mode", report.mode == Mode::kPostcopy ? "postcopy" : "precopy"},
      {"device", text_or_null(report.device)},
      {"link", text_or_null(report.link)},
      {"tracker", text_or_null(report.tracker)},
      {"total_ms", milliseconds(report.total)},
      {"downtime_ms", milliseconds(report.downtime)},
      {"phases_ms",
       {{"setup", milliseconds(report.phases.setup)},
        {"precopy", milliseconds(report.phases.precopy)},
        {"handover", milliseconds(report.phases.handover)},
        {"postcopy", milliseconds(report.phases.postcopy)}}},
      {"rounds", report.rounds},
      {"page_size", report.page_size},
      {"pages",
       {{"normal", report.pages.normal},
        {"zero", report.pages.zero},
        {"requested", report.pages.requested},
        {"missing", report.pages.missing}}},
      {"bytes",
       {{"payload", report.bytes.payload},
        {"control", report.bytes.control},
        {"total", report.bytes.total()},
        {"resent", report.bytes.resent},
        {"saved", report.bytes.saved}}},
      {"reconnections", report.reconnections},
      {"verification",
       {{"compared", report.verification.compared},
        {"mismatched", report.verification.mismatched}}},
  };
  // QEMU keeps the times of its guest's faults to itself.
  if (report.mode == Mode::kPostcopy && report.protocol == Protocol::kVerbena) {
    json["fault_us"] = latencies(report.faults);
    json["faults"] = report.faults.count();
    json["blocked_ms"] = milliseconds(report.faults.blocked);
  }
  if (outcome.verified) json["verified"] = *outcome.verified;
  if (outcome.source_intact) json["source_intact"] = *outcome.source_intact;
  if (outcome.output) json["output"] = *outcome.output;
  return dump(json);
}

std::string json_text(const ConnectionOutcome& outcome) {
  const Report& report = outcome.report;
  return dump({{"version", kFormatVersion},
               {"connection", outcome.number},
               {"status", name_of(report.status)},
               {"error", report.error ? Json(report.error->message) : Json()},
               {"peer", text_or_null(outcome.peer)},
               {"security", name_of(report.security)},
               {"device", text_or_null(report.device)},
               {"link", text_or_null(report.link)},
               {"total_ms", milliseconds(report.total)},
               {"bytes",
                {{"sent", outcome.sent},
                 {"received", outcome.received},
                 {"total", report.bytes.total()},
                 {"resent", report.bytes.resent},
                 {"saved", report.bytes.saved}}},
               {"reconnections", report.reconnections}});
}

std::string json_text(const GuestSummary& guest) {
  Json blocks = Json::array();
  for (const auto& [name, size, zero_size] : guest.blocks) {
    blocks.push_back({{"name", name}, {"size", size}, {"zero_size", zero_size}});
  }
  Json devices = Json::array();
  for (const auto& [name, count] : guest.devices) {
    devices.push_back({{"name", name}, {"count", count}});
  }
  return dump({{"version", kFormatVersion},
               {"format", guest.format},
               {"file_size", guest.file_size},
               {"machine", text_or_null(guest.machine)},
               {"page_size", guest.page_size},
               {"ram_size", guest.ram_size},
               {"zero_size", guest.zero_size},
               {"blocks", blocks},
               {"device_state_size", guest.device_state_size},
               {"devices", devices},
               {"qemu_options", guest.qemu_options}});
}

std::vector<GuestSummary::Device> described_devices(std::string_view description) {
  // Only the names are kept, which are three levels down: the rest may be of any size and depth.
  std::map<std::string, std::uint64_t> counts;
  bool is_name = false;
  const auto note = [&](int depth, Json::parse_event_t event, const Json& part) {
    if (is_name && part.is_string()) ++counts[part.get<std::string>()];
    is_name = depth == 3 && event == Json::parse_event_t::key && part == "name";
    return depth == 0 || (depth == 1 && (event != Json::parse_event_t::key || part == "devices")) ||
           (depth == 2 && event == Json::parse_event_t::object_start);
  };
  if (Json::parse(description, note, /*allow_exceptions=*/false).is_discarded()) return {};
  std::vector<GuestSummary::Device> devices;
  devices.reserve(counts.size());
  for (const auto& [name, count] : counts) devices.push_back({name, count});
  return devices;
}

std::string json_text(std::span<const Finding> findings, bool usable) {
  Json checks = Json::array();
  for (const Finding& finding : findings) {
    checks.push_back({{"name", finding.name},
                      {"ok", finding.ok},
                      {"detail", finding.detail},
                      {"remedy", text_or_null(finding.remedy)}});
  }
  return dump({{"version", kFormatVersion}, {"usable", usable}, {"checks", checks}});
}

}  // namespace verbena::cli
