#pragma once

#include <memory>

#include <rdma/rdma_cma.h>

namespace verbena::device::cm {

// Zero, or an error of getaddrinfo's.
int find_addresses(const char* node, const char* service, const rdma_addrinfo* hints,
                   rdma_addrinfo*& result);
void free_addresses(rdma_addrinfo* list);

struct FreeAddresses {
  void operator()(rdma_addrinfo* list) const { free_addresses(list); }
};
using AddressList = std::unique_ptr<rdma_addrinfo, FreeAddresses>;

AddressList copy_addresses(const rdma_addrinfo& list);

}  // namespace verbena::device::cm
