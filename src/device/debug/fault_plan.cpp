#include "device/debug/fault_plan.hpp"

#include "device/debug/run_record.hpp"
#include "device/debug/trace.hpp"
#include "device/os/diagnostics.hpp"
#include "device/os/errors.hpp"
#include "device/os/fork.hpp"
#include "device/os/identity.hpp"
#include "device/os/random.hpp"
#include "device/os/settings.hpp"

namespace verbena::device::faults {
namespace {

// Only a process that has used the device reports on it.
std::atomic<pid_t> user = 0;

bool is_supervised() {
  const RunRecord* record = RunRecord::of_this_process();
  return record != nullptr && record->reports_faults;
}

}  // namespace

Plan::Plan() {
  const std::string_view text = environment("VERBENA_FAULTS");
  if (text.empty()) return;
  const std::string_view given_seed = environment("VERBENA_SEED");
  const auto seed = !given_seed.empty() ? parse_seed(given_seed) : random_value<std::uint32_t>();
  auto faults = parse_faults(text);
  if (!faults) {
    mistake_ = "VERBENA_FAULTS: " + faults.error().message;
  } else if (!seed) {
    mistake_ = "VERBENA_SEED: " + seed.error().message;
  } else {
    faults_ = std::move(*faults);
    seed_ = *seed;
  }
  for (const Fault& fault : faults_) {
    is_own_.push_back((!fault.rank || fault.rank == process_rank()) &&
                      (fault.process.empty() || process_is_named(fault.process)));
  }
}

Plan* Plan::instance() {
  Plan& plan = per_process<Plan>();
  if (!plan.mistake_.empty()) {
    say(plan.mistake_);
    refuse(EINVAL, "a setting is wrong");
  }
  if (plan.faults_.empty()) return nullptr;
  if (!plan.is_announced_.exchange(true) && !is_supervised()) {
    user = getpid();
    say(concat("faults have VERBENA_SEED=", plan.seed_));
  }
  return &plan;
}

void Plan::report_at_exit() {
  if (user != getpid()) return;
  const Plan& plan = per_process<Plan>();
  for (std::size_t i = 0; i < plan.faults_.size(); ++i) {
    if (plan.is_own_[i] && plan.firings_[i] == 0) {
      say(concat("the fault '", plan.faults_[i].text, "' never fired in process ", user.load()));
    }
  }
}

bool Plan::fire(const Fault& fault, std::uint32_t track, const std::string& occasion) {
  const auto index = static_cast<std::size_t>(&fault - faults_.data());
  const std::uint64_t earlier = firings_[index]++;
  if (fault.times != 0 && earlier >= fault.times) return false;
  if (earlier == 0) {
    say(concat("the fault '", fault.text, "' fires ", occasion, ", in ", process_label()));
    if (RunRecord* record = RunRecord::of_this_process()) record->has_fired[index] = true;
  }
  trace::mark(track, "fault", fault.text, occasion);
  return true;
}

bool Plan::concerns_this_process(const Fault& fault) const {
  return is_own_[static_cast<std::size_t>(&fault - faults_.data())];
}

}  // namespace verbena::device::faults
