#pragma once

// The constants of verbs, as the user knows them from its headers.

#include <string>
#include <string_view>

#include <infiniband/verbs.h>

namespace verbena::device {

std::string_view name_of(ibv_wr_opcode opcode);
std::string name_of(ibv_wc_status status);
std::string_view name_of(ibv_qp_state state);
std::string_view name_of(ibv_qp_type type);
std::string attribute_names(int mask);
std::string right_names(unsigned rights);

}  // namespace verbena::device
