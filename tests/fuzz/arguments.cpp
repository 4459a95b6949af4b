// What a user types: faults, addresses, sizes, rates and times. Nothing is looked up or dialled.

#include "base/units.hpp"
#include "device/debug/fault_spec.hpp"
#include "fuzz/target.hpp"
#include "rdma/address.hpp"

namespace verbena::fuzz::arguments {
namespace {

template <class Outcome>
Outcome explained(Outcome outcome) {
  require(outcome || !outcome.error().message.empty(), "a refusal gives its reason");
  return outcome;
}

bool run(View input) {
  const std::string_view text(reinterpret_cast<const char*>(input.data()), input.size());
  if (const auto size = explained(parse_size(text))) {
    require(*size <= INT64_MAX, "a size is less than 8 EiB");
  }
  if (const auto time = explained(parse_time(text))) {
    require(time->count() >= 0 && *time <= std::chrono::days(366), "a time is at most a year");
  }
  explained(parse_rate(text));
  explained(device::faults::parse_seed(text));
  if (const auto address = explained(rdma::parse_address(text))) {
    if (const auto ip = SocketAddress::parse(address->host, address->port)) {
      const auto again = rdma::parse_address(ip->text());
      require(again && again->port == address->port, "an address is read as it is written");
    }
  }
  const auto faults = explained(device::faults::parse_faults(text));
  if (!faults) return false;
  require(faults->size() <= device::faults::kMaxFaults, "the faults are within their limit");
  for (const device::faults::Fault& fault : *faults) {
    const auto alone = device::faults::parse_faults(fault.text);
    require(alone && alone->size() == 1 && alone->front().kind == fault.kind,
            "a fault means the same by itself");
  }
  return !faults->empty();
}

std::vector<Bytes> seeds() {
  std::vector<Bytes> all;
  for (const std::string_view text :
       {"1.5GiB", "10Gbit/s", "30ms", "rdma:127.0.0.1:4444", "[::1]:1", "host:0",
        "cut,nth=2,qp=1;delay=1ms,on=send+read,p=1%",
        "fail=fatal-err,every=3,times=2,rank=0,process=rping",
        "silence,after=1s,for=2ms;memlock=8M;reject"}) {
    append(all.emplace_back(), std::as_bytes(std::span(text)));
  }
  return all;
}

const bool is_added = add_target("arguments", {run, seeds});

}  // namespace
}  // namespace verbena::fuzz::arguments
