#include "device/verbs/names.hpp"

#include <initializer_list>

#include "base/concat.hpp"

namespace verbena::device {
namespace {

using Names = std::initializer_list<std::string_view>;

std::string_view pick(unsigned index, Names names) {
  return index < names.size() ? names.begin()[index] : "unknown";
}

std::string bit_names(unsigned bits, std::string_view prefix, Names names) {
  std::string text;
  for (unsigned bit = 0; bit < 32; ++bit) {
    if ((bits >> bit & 1) == 0) continue;
    if (!text.empty()) text += " and ";
    text += bit < names.size() ? concat(prefix, pick(bit, names)) : concat("bit ", bit);
  }
  return text;
}

std::optional<std::string> why_refused(const ibv_sge& sge, const Access& access) {
  const std::string key = concat("the key ", Hex{sge.lkey});
  const auto found = KeyTable::instance().find(sge.lkey);
  if (!found) {
    return key + (KeyTable::instance().was_revoked(sge.lkey)
                      ? " has been deregistered or invalidated"
                      : " belongs to no region");
  }
  const Grant grant = found->slot->read();
  if (grant.locate(sge.addr, sge.length, access)) return std::nullopt;
  if (grant.domain != access.domain) return key + " is of another protection domain";
  if (grant.queue_pair != 0 && grant.queue_pair != access.queue_pair) {
    return concat(key, " is of a window that is bound to queue pair ", Hex{grant.queue_pair});
  }
  const std::string region = concat("the region of ", grant.length, " bytes at ", Hex{grant.start},
                                    " with key ", Hex{sge.lkey});
  const std::uint32_t missing = access.rights & ~grant.rights;
  if ((missing & kLocalRead) != 0) return key + " is a window's, and no use as a local key";
  if (missing != 0) return concat(region, " lacks ", right_names(missing));
  const std::string range = concat(sge.length, " bytes at ", Hex{sge.addr});
  if (sge.addr < grant.start) {
    return concat(range, " start ", grant.start - sge.addr, " bytes before ", region);
  }
  return concat(range, " overrun ", region, " by ",
                sge.addr - grant.start + sge.length - grant.length, " bytes");
}

}  // namespace

std::string_view name_of(ibv_wr_opcode opcode) {
  return pick(opcode, {"WRITE", "WRITE_WITH_IMM", "SEND", "SEND_WITH_IMM", "READ", "CMP_AND_SWP",
                       "FETCH_AND_ADD", "LOCAL_INV", "BIND_MW", "SEND_WITH_INV"});
}

std::string name_of(ibv_wc_status status) {
  return concat(
      "IBV_WC_",
      pick(status,
           {"SUCCESS",          "LOC_LEN_ERR",       "LOC_QP_OP_ERR",     "LOC_EEC_OP_ERR",
            "LOC_PROT_ERR",     "WR_FLUSH_ERR",      "MW_BIND_ERR",       "BAD_RESP_ERR",
            "LOC_ACCESS_ERR",   "REM_INV_REQ_ERR",   "REM_ACCESS_ERR",    "REM_OP_ERR",
            "RETRY_EXC_ERR",    "RNR_RETRY_EXC_ERR", "LOC_RDD_VIOL_ERR",  "REM_INV_RD_REQ_ERR",
            "REM_ABORT_ERR",    "INV_EECN_ERR",      "INV_EEC_STATE_ERR", "FATAL_ERR",
            "RESP_TIMEOUT_ERR", "GENERAL_ERR"}));
}

std::string_view name_of(ibv_qp_state state) {
  return pick(state, {"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"});
}

std::string_view name_of(ibv_qp_type type) {
  if (type == IBV_QPT_XRC_SEND || type == IBV_QPT_XRC_RECV) return "XRC";
  return pick(type - IBV_QPT_RC, {"RC", "UC", "UD"});
}

std::string attribute_names(int mask) {
  return bit_names(mask, "IBV_QP_",
                   {"STATE",
                    "CUR_STATE",
                    "EN_SQD_ASYNC_NOTIFY",
                    "ACCESS_FLAGS",
                    "PKEY_INDEX",
                    "PORT",
                    "QKEY",
                    "AV",
                    "PATH_MTU",
                    "TIMEOUT",
                    "RETRY_CNT",
                    "RNR_RETRY",
                    "RQ_PSN",
                    "MAX_QP_RD_ATOMIC",
                    "ALT_PATH",
                    "MIN_RNR_TIMER",
                    "SQ_PSN",
                    "MAX_DEST_RD_ATOMIC",
                    "PATH_MIG_STATE",
                    "CAP",
                    "DEST_QPN"});
}

std::string right_names(unsigned rights) {
  return bit_names(rights, "IBV_ACCESS_",
                   {"LOCAL_WRITE", "REMOTE_WRITE", "REMOTE_READ", "REMOTE_ATOMIC", "MW_BIND"});
}

std::string why_refused(SgeList sges, const Access& access) {
  for (const ibv_sge& sge : sges) {
    if (auto why = sge.length != 0 ? why_refused(sge, access) : std::nullopt) return *why;
  }
  return "the registered memory has been unmapped or protected";
}

std::string too_long(std::uint64_t message, std::uint64_t receive) {
  return concat("a message of ", message, " bytes overruns the receive of ", receive, " by ",
                message - receive, " bytes");
}

}  // namespace verbena::device
