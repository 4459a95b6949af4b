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

}  // namespace verbena::device
