#include "device/verbs/qp_attributes.hpp"

#include "device/os/errors.hpp"
#include "device/verbs/address_handle.hpp"
#include "device/verbs/device.hpp"
#include "device/verbs/names.hpp"

namespace verbena::device {
namespace {

constexpr std::uint32_t k24Bits = 0xffffff;
// Threads are scheduled more coarsely than an adapter's timers run.
constexpr auto kShortestRetryTime = std::chrono::milliseconds(100);

struct Rule {
  int required = 0;
  int optional = 0;
};

// Groups of attributes, which are empty for the types that they do not concern.
struct Groups {
  explicit Groups(ibv_qp_type type) {
    const bool is_connected = type != IBV_QPT_UD;
    const bool responds = type == IBV_QPT_RC || type == IBV_QPT_XRC_RECV;
    const bool requests = type == IBV_QPT_RC || type == IBV_QPT_XRC_SEND;
    guard = is_connected ? IBV_QP_ACCESS_FLAGS : IBV_QP_QKEY;
    if (is_connected) path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    if (responds) responder = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    if (responds || requests) requester = IBV_QP_TIMEOUT;
    if (requests) requester |= IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
  }

  int guard = 0;
  int path = 0;
  int responder = 0;
  int requester = 0;
};

std::optional<Rule> rule_for(ibv_qp_type type, ibv_qp_state from, ibv_qp_state to) {
  const Groups groups(type);
  const int placement = IBV_QP_PKEY_INDEX | IBV_QP_PORT | groups.guard;
  const int tuning = IBV_QP_CUR_STATE | groups.guard | (groups.responder & IBV_QP_MIN_RNR_TIMER) |
                     (groups.path != 0 ? IBV_QP_PATH_MIG_STATE : 0);
  const auto is = [=](ibv_qp_state a, ibv_qp_state b) { return from == a && to == b; };

  if (to == IBV_QPS_RESET || to == IBV_QPS_ERR) return Rule{};
  if (is(IBV_QPS_RESET, IBV_QPS_INIT)) return Rule{placement, 0};
  if (is(IBV_QPS_INIT, IBV_QPS_INIT)) return Rule{0, placement};
  if (is(IBV_QPS_INIT, IBV_QPS_RTR)) {
    return Rule{groups.path | groups.responder, IBV_QP_PKEY_INDEX | groups.guard};
  }
  if (is(IBV_QPS_RTR, IBV_QPS_RTS)) return Rule{IBV_QP_SQ_PSN | groups.requester, tuning};
  if (is(IBV_QPS_RTS, IBV_QPS_RTS) || is(IBV_QPS_SQD, IBV_QPS_RTS)) return Rule{0, tuning};
  if (is(IBV_QPS_SQE, IBV_QPS_RTS)) return Rule{0, IBV_QP_CUR_STATE | groups.guard};
  if (is(IBV_QPS_RTS, IBV_QPS_SQD)) return Rule{0, IBV_QP_EN_SQD_ASYNC_NOTIFY};
  if (is(IBV_QPS_SQD, IBV_QPS_SQD)) {
    return Rule{
        0, placement | tuning | (groups.path & IBV_QP_AV) | groups.responder | groups.requester};
  }
  return std::nullopt;
}

// Each half of XRC ignores the other's attributes, as the kernel does, so that a program can give
// both the masks of RC.
int ignored_attributes(ibv_qp_type type) {
  if (type != IBV_QPT_XRC_SEND && type != IBV_QPT_XRC_RECV) return 0;
  const Groups all(IBV_QPT_RC);
  const Groups own(type);
  return (all.responder | all.requester) & ~(own.responder | own.requester);
}

}  // namespace

int required_attributes(ibv_qp_type type, ibv_qp_state from, ibv_qp_state to) {
  const auto rule = rule_for(type, from, to);
  return rule ? IBV_QP_STATE | rule->required : 0;
}

ibv_qp_attr modified(ibv_qp_type type, const ibv_qp_attr& current, const ibv_qp_attr& wish,
                     int mask) {
  mask &= ~ignored_attributes(type);
  const auto has = [mask](int attribute) { return (mask & attribute) != 0; };
  require(!has(IBV_QP_ALT_PATH | IBV_QP_RATE_LIMIT), EOPNOTSUPP,
          "alternate paths and rate limits are not supported");
  require(!has(IBV_QP_CUR_STATE) || wish.cur_qp_state == current.qp_state, EINVAL,
          "the queue pair is not in cur_qp_state");
  const ibv_qp_state state = has(IBV_QP_STATE) ? wish.qp_state : current.qp_state;
  const auto rule = rule_for(type, current.qp_state, state);
  const auto object = [&](const auto&... why) {
    refuse(EINVAL, concat("the transition from ", name_of(current.qp_state), " to ", name_of(state),
                          " ", why...));
  };
  if (!rule) object("does not exist");
  if (const int lacking = rule->required & ~mask) object("lacks ", attribute_names(lacking));
  if (const int extra = mask & ~(rule->required | rule->optional | IBV_QP_STATE)) {
    object("does not take ", attribute_names(extra));
  }

  ibv_qp_attr result = state == IBV_QPS_RESET ? ibv_qp_attr{.cap = current.cap} : current;
  result.qp_state = result.cur_qp_state = state;
  const auto take = [&](int attribute, auto field, std::uint64_t highest = UINT64_MAX) {
    if (!has(attribute)) return;
    if (const auto value = static_cast<std::uint64_t>(wish.*field); value > highest) {
      object("has ", value, " for ", attribute_names(attribute), ", and the most is ", highest);
    }
    result.*field = wish.*field;
  };
  take(IBV_QP_PKEY_INDEX, &ibv_qp_attr::pkey_index, 0);
  take(IBV_QP_PORT, &ibv_qp_attr::port_num);
  take(IBV_QP_QKEY, &ibv_qp_attr::qkey);
  take(IBV_QP_ACCESS_FLAGS, &ibv_qp_attr::qp_access_flags);
  take(IBV_QP_PATH_MTU, &ibv_qp_attr::path_mtu, IBV_MTU_4096);
  take(IBV_QP_DEST_QPN, &ibv_qp_attr::dest_qp_num, k24Bits);
  take(IBV_QP_RQ_PSN, &ibv_qp_attr::rq_psn);
  take(IBV_QP_SQ_PSN, &ibv_qp_attr::sq_psn);
  take(IBV_QP_MAX_DEST_RD_ATOMIC, &ibv_qp_attr::max_dest_rd_atomic, limits::kReadDepth);
  take(IBV_QP_MAX_QP_RD_ATOMIC, &ibv_qp_attr::max_rd_atomic, limits::kReadDepth);
  take(IBV_QP_MIN_RNR_TIMER, &ibv_qp_attr::min_rnr_timer, 31);
  take(IBV_QP_TIMEOUT, &ibv_qp_attr::timeout, 31);
  take(IBV_QP_RETRY_CNT, &ibv_qp_attr::retry_cnt, 7);
  take(IBV_QP_RNR_RETRY, &ibv_qp_attr::rnr_retry, 7);
  take(IBV_QP_PATH_MIG_STATE, &ibv_qp_attr::path_mig_state, IBV_MIG_MIGRATED);
  result.en_sqd_async_notify = has(IBV_QP_EN_SQD_ASYNC_NOTIFY) ? wish.en_sqd_async_notify : 0;
  result.rq_psn &= k24Bits;
  result.sq_psn &= k24Bits;

  if (has(IBV_QP_PORT)) Device::check_port(wish.port_num);
  require(!has(IBV_QP_PATH_MTU) || wish.path_mtu >= IBV_MTU_256, EINVAL, "the MTU is unknown");
  if (has(IBV_QP_AV)) {
    Path::from(wish.ah_attr);
    result.ah_attr = wish.ah_attr;
  }
  return result;
}

std::optional<Clock::duration> retry_time(std::uint8_t timeout, std::uint8_t retry_count) {
  if (timeout == 0) return std::nullopt;
  const std::chrono::nanoseconds one_try(std::int64_t{4096} << timeout);
  return std::max<Clock::duration>(one_try * (retry_count + 1), kShortestRetryTime);
}

}  // namespace verbena::device
