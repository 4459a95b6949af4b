#include "api/c_report.hpp"

#include <utility>

namespace verbena::c {
namespace {

// The two APIs number their enumerations alike.
static_assert(VERBENA_ERROR_APPLICATION == static_cast<int>(ErrorCode::kApplication) + 1);
static_assert(VERBENA_INCOMPLETE == static_cast<int>(Status::kIncomplete));
static_assert(VERBENA_SECURITY_ENCRYPTED == static_cast<int>(Security::kEncrypted));
static_assert(VERBENA_PROTOCOL_QEMU == static_cast<int>(Protocol::kQemu));

std::uint64_t ns_of(std::chrono::nanoseconds time) { return time.count(); }

}  // namespace

verbena_code code_of(ErrorCode code) {
  return static_cast<verbena_code>(static_cast<int>(code) + 1);
}

ReportView::ReportView(Report report) : report_(std::move(report)) {
  for (const Pass& pass : report_.history) {
    passes_.push_back({.struct_size = sizeof(verbena_pass),
                       .began_ns = ns_of(pass.began),
                       .duration_ns = ns_of(pass.duration),
                       .dirty_bytes = pass.dirty,
                       .payload_bytes = pass.payload});
  }
  for (const verbena_pass& pass : passes_) history_.push_back(&pass);
  for (const auto& [below, count] : report_.faults.histogram) {
    fault_histogram_.push_back({ns_of(below), count});
  }
  view_ = {.struct_size = sizeof(verbena_report),
           .status = static_cast<verbena_status>(report_.status),
           .code = report_.error ? code_of(report_.error->code) : VERBENA_OK,
           .error = report_.error ? report_.error->message.c_str() : "",
           .mode = static_cast<verbena_mode>(report_.mode),
           .security = static_cast<verbena_security>(report_.security),
           .device = report_.device.c_str(),
           .link = report_.link.c_str(),
           .total_ns = ns_of(report_.total),
           .downtime_ns = ns_of(report_.downtime),
           .rounds = report_.rounds,
           .reconnections = report_.reconnections,
           .normal_pages = report_.pages.normal,
           .zero_pages = report_.pages.zero,
           .requested_pages = report_.pages.requested,
           .missing_pages = report_.pages.missing,
           .payload_bytes = report_.bytes.payload,
           .control_bytes = report_.bytes.control,
           .compared_pages = report_.verification.compared,
           .mismatched_pages = report_.verification.mismatched,
           .protocol = static_cast<verbena_protocol>(report_.protocol),
           .page_size = static_cast<std::uint32_t>(report_.page_size),
           .tracker = report_.tracker.c_str(),
           .resent_bytes = report_.bytes.resent,
           .setup_ns = ns_of(report_.phases.setup),
           .precopy_ns = ns_of(report_.phases.precopy),
           .handover_ns = ns_of(report_.phases.handover),
           .postcopy_ns = ns_of(report_.phases.postcopy),
           .history = history_.data(),
           .history_count = history_.size(),
           .fault_histogram = fault_histogram_.data(),
           .fault_bucket_count = fault_histogram_.size(),
           .fault_blocked_ns = ns_of(report_.faults.blocked),
           .saved_bytes = report_.bytes.saved};
}

}  // namespace verbena::c
