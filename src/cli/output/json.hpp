#pragma once

#include <span>
#include <string>

#include "cli/output/results.hpp"

namespace verbena::cli {

// Each is one object on one line. docs/command.md lists the fields.
std::string json_text(const Outcome& outcome);
std::string json_text(std::span<const Finding> findings, bool usable);
std::string json_text(const ConnectionOutcome& outcome);
std::string json_text(const GuestSummary& guest);
std::string json_text(const Progress& progress);
std::string last_update_text(const Report& report);

// The devices in QEMU's description of a guest; none if that cannot be read.
std::vector<GuestSummary::Device> described_devices(std::string_view description);

// As those objects call it.
const char* name_of(Status status);
const char* name_of(Security security);

}  // namespace verbena::cli
