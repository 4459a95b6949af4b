#pragma once

#include <vector>

#include "verbena/report.hpp"
#include "verbena/verbena.h"

namespace verbena::c {

verbena_code code_of(ErrorCode code);

// A report as the C API shows it, with all that its pointers lead to.
class ReportView {
 public:
  explicit ReportView(Report report);
  ReportView(const ReportView&) = delete;
  ReportView& operator=(const ReportView&) = delete;
  ~ReportView() = default;

  [[nodiscard]] const Report& report() const { return report_; }
  [[nodiscard]] const verbena_report* get() const { return &view_; }

 private:
  const Report report_;
  std::vector<verbena_pass> passes_;
  std::vector<const verbena_pass*> history_;
  std::vector<verbena_fault_bucket> fault_histogram_;
  verbena_report view_{};
};

}  // namespace verbena::c
