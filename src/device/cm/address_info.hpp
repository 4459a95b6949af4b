#pragma once

#include <rdma/rdma_cma.h>

namespace verbena::device::cm {

// Zero, or an error of getaddrinfo's.
int find_addresses(const char* node, const char* service, const rdma_addrinfo* hints,
                   rdma_addrinfo*& result);
void free_addresses(rdma_addrinfo* list);

}  // namespace verbena::device::cm
