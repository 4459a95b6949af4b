#pragma once

// Words for messages: the constants of verbs as its headers spell them, and why an access fails.

#include <string>
#include <string_view>

#include "device/memory/key_refs.hpp"

namespace verbena::device {

std::string_view name_of(ibv_wr_opcode opcode);
std::string name_of(ibv_wc_status status);
std::string_view name_of(ibv_qp_state state);
std::string_view name_of(ibv_qp_type type);
std::string attribute_names(int mask);
std::string right_names(unsigned rights);

// The rule by which the keys refuse this access, with its numbers.
std::string why_refused(SgeList sges, const Access& access);
std::string too_long(std::uint64_t message, std::uint64_t receive);

}  // namespace verbena::device
