#include "device/cm/address_info.hpp"

#include <netdb.h>

#include <cstring>
#include <memory>
#include <optional>
#include <utility>

#include "base/socket_address.hpp"
#include "device/os/errors.hpp"

namespace verbena::device::cm {
namespace {

struct Entry : rdma_addrinfo {
  static void set(const std::optional<SocketAddress>& address, sockaddr_storage& storage,
                  sockaddr*& pointer, socklen_t& size) {
    if (!address) return;
    pointer = static_cast<sockaddr*>(std::memcpy(&storage, address->get(), address->size()));
    size = address->size();
  }

  sockaddr_storage source;
  sockaddr_storage destination;
};

std::optional<SocketAddress> given(const sockaddr* address, socklen_t size) {
  return size == 0 ? std::nullopt : SocketAddress::from(address);
}

// `found` stands in for the hint at its own end.
rdma_addrinfo* make_entry(const rdma_addrinfo& hints, const std::optional<SocketAddress>& found) {
  auto source = given(hints.ai_src_addr, hints.ai_src_len);
  auto destination = given(hints.ai_dst_addr, hints.ai_dst_len);
  if (found) ((hints.ai_flags & RAI_PASSIVE) != 0 ? source : destination) = found;
  require(source || destination, EINVAL, "there is neither a name nor an address");
  if (found && source && destination && source->family() != destination->family()) return nullptr;

  const bool is_datagram = hints.ai_qp_type == IBV_QPT_UD ||
                           (hints.ai_qp_type == 0 && (hints.ai_port_space == RDMA_PS_UDP ||
                                                      hints.ai_port_space == RDMA_PS_IPOIB));
  const bool is_reliable = hints.ai_qp_type == 0 || hints.ai_qp_type == IBV_QPT_RC;
  const int usual_space = is_datagram ? RDMA_PS_UDP : is_reliable ? RDMA_PS_TCP : RDMA_PS_IB;
  auto* entry = new Entry{};
  entry->ai_flags = hints.ai_flags;
  entry->ai_family = (destination ? destination : source)->family();
  entry->ai_qp_type = is_datagram ? IBV_QPT_UD : is_reliable ? IBV_QPT_RC : hints.ai_qp_type;
  entry->ai_port_space = hints.ai_port_space != 0 ? hints.ai_port_space : usual_space;
  Entry::set(source, entry->source, entry->ai_src_addr, entry->ai_src_len);
  Entry::set(destination, entry->destination, entry->ai_dst_addr, entry->ai_dst_len);
  return entry;
}

}  // namespace

int find_addresses(const char* node, const char* service, const rdma_addrinfo* hints,
                   rdma_addrinfo*& result) {
  const rdma_addrinfo wish = hints != nullptr ? *hints : rdma_addrinfo{};
  if (node == nullptr && service == nullptr) {
    result = make_entry(wish, std::nullopt);
    return 0;
  }

  const addrinfo question{.ai_flags = ((wish.ai_flags & RAI_PASSIVE) != 0 ? AI_PASSIVE : 0) |
                                      ((wish.ai_flags & RAI_NUMERICHOST) != 0 ? AI_NUMERICHOST : 0),
                          .ai_family = wish.ai_family,
                          .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (const int error = getaddrinfo(node, service, &question, &first); error != 0) return error;
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> answers(first, freeaddrinfo);

  AddressList list;
  rdma_addrinfo* last = nullptr;
  for (const addrinfo* answer = first; answer != nullptr; answer = answer->ai_next) {
    rdma_addrinfo* entry = make_entry(wish, SocketAddress::from(answer->ai_addr));
    if (entry == nullptr) continue;
    if (last == nullptr) {
      list.reset(entry);
    } else {
      last->ai_next = entry;
    }
    last = entry;
  }
  if (!list) return EAI_FAMILY;
  result = list.release();
  return 0;
}

AddressList copy_addresses(const rdma_addrinfo& list) {
  AddressList copy(make_entry(list, std::nullopt));
  if (list.ai_next != nullptr) copy->ai_next = copy_addresses(*list.ai_next).release();
  return copy;
}

void free_addresses(rdma_addrinfo* list) {
  while (list != nullptr) delete static_cast<Entry*>(std::exchange(list, list->ai_next));
}

}  // namespace verbena::device::cm
