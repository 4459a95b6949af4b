#pragma once

// Between the connection manager's messages on the wire and the terms of cm/provider.hpp.

#include "device/roce/protocol/manager.hpp"

namespace verbena::device::roce {

// A peer tells a stale connection from a new one by the GUID and the queue pair's number, so each
// address has a GUID of its own. Its first bytes say that the device is Verbena's.
std::uint64_t guid_for(const Gid& address);
bool is_verbenas(std::uint64_t guid);

// A REQ or a SIDR_REQ, without its ids.
Mad request_message(const cm::Request& request);
// Its type of queue pair is zero if the transport is unknown.
cm::Request request_in(const Mad& mad, const Route& route);

void put_params(const cm::ConnParams& params, Mad& mad);
// Those of a request, or of the reply to it.
cm::ConnParams params_in(const Mad& mad, const Mad& request, const Gid& sender);

void put_private_data(Bytes data, Mad& mad);
LookupStatus status_for(std::uint16_t reason);
std::uint16_t reason_for(LookupStatus status);

}  // namespace verbena::device::roce
