set(sources
  os/addresses.cpp os/copy_helper.cpp os/descriptors.cpp os/diagnostics.cpp os/fork.cpp
  os/identity.cpp os/mapping.cpp os/reactor.cpp os/repeat_counter.cpp os/settings.cpp os/sockets.cpp
  os/threads.cpp
  memory/key_table.cpp memory/safe_copy.cpp
  verbs/address_handle.cpp verbs/completion_queue.cpp verbs/context.cpp verbs/device.cpp
  verbs/memory_region.cpp verbs/memory_window.cpp verbs/names.cpp verbs/objects.cpp
  verbs/qp_attributes.cpp verbs/queue_pair.cpp verbs/queue_pair_datagrams.cpp
  verbs/queue_pair_handle.cpp verbs/send_queue.cpp verbs/shared_receive_queue.cpp
  verbs/xrc_domain.cpp
  cm/address_info.cpp cm/cm_id.cpp cm/cm_id_addresses.cpp cm/connection.cpp
  cm/connection_attributes.cpp cm/port.cpp cm/resources.cpp
  stream/link/direct_access.cpp stream/link/input.cpp stream/link/link.cpp stream/link/listener.cpp
  stream/link/local_stream.cpp stream/link/output.cpp stream/link/tcp_stream.cpp
  stream/link/write_slot.cpp
  stream/bound_port.cpp
  stream/connected_transport.cpp stream/datagram_transport.cpp stream/endpoint.cpp
  stream/multicast.cpp stream/qpn_table.cpp stream/remote_queue_pair.cpp stream/requester.cpp
  stream/requester_responses.cpp stream/responder.cpp stream/response_queue.cpp stream/transport.cpp
  stream/xrc_relay.cpp
  roce/udp/capture.cpp roce/udp/local_sockets.cpp roce/udp/port.cpp roce/udp/port_holders.cpp
  roce/udp/receiver.cpp roce/udp/sender.cpp roce/udp/socket_group.cpp
  roce/connected_transport.cpp roce/datagram_transport.cpp roce/endpoint.cpp roce/management.cpp
  roce/multicast.cpp roce/provider.cpp roce/request_target.cpp roce/transport.cpp
  debug/checker.cpp debug/fault_injector.cpp debug/fault_plan.cpp debug/process_faults.cpp
  debug/rnr_waits.cpp debug/run_record.cpp debug/trace.cpp
  abi/cm_endpoints.cpp abi/cm_ids.cpp abi/context_operations.cpp abi/extended_operations.cpp
  abi/future_calls.cpp abi/kernel_structures.cpp abi/names.cpp abi/providers.cpp
  abi/recent_calls.cpp abi/unsupported.cpp abi/verbs_device.cpp abi/verbs_objects.cpp
)

# `verbena run` checks faults with the parser that the device uses.
verbena_layer(fault_spec SOURCES debug/fault_spec.cpp USES verbena_base)

# RoCE's state machines do no I/O, and are tested apart from the device.
verbena_layer(roce_protocol
  SOURCES roce/protocol/icrc.cpp roce/protocol/manager.cpp roce/protocol/manager_messages.cpp
    roce/protocol/requester.cpp roce/protocol/responder.cpp roce/protocol/wire.cpp
  USES verbena_base ${VERBENA_LIBDEFLATE})
target_compile_options(verbena_roce_protocol PRIVATE -fno-semantic-interposition -fno-plt)

add_library(verbena_device_code OBJECT ${sources})
target_link_libraries(verbena_device_code PUBLIC
  verbena_base verbena_fault_spec verbena_roce_protocol Threads::Threads)
target_compile_definitions(verbena_device_code PRIVATE VERBENA_VERSION="${PROJECT_VERSION}")
# The verbs structures overlay one another, and their enumerations hold whatever a program put there.
target_compile_options(verbena_device_code PRIVATE
  -fno-strict-aliasing -fno-sanitize=enum -fno-semantic-interposition -fno-plt)
# A short message passes through a hundred small functions, and GCC's limits leave most as calls.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND NOT VERBENA_SANITIZE AND NOT CMAKE_UNITY_BUILD)
  target_compile_options(verbena_device_code PRIVATE --param=inline-unit-growth=200
    --param=max-inline-insns-auto=150 --param=large-stack-frame-growth=10000)
endif()
# As one unit it builds several times as fast, and the data path is inlined across files.
set_target_properties(verbena_device_code PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
foreach(source IN LISTS sources)
  if(source MATCHES "^(cm|abi)/")
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP calls)
  elseif(source MATCHES "^roce/")
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP roce)
  else()
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP core)
  endif()
endforeach()

# It is a guest in other programs: it needs only glibc, shows only its exports, calls its own
# functions whatever else is loaded, and stays loaded for its threads.
function(verbena_device_library name source)
  add_library(verbena_${name} SHARED ${source})
  target_link_libraries(verbena_${name} PRIVATE verbena_device_code)
  set_target_properties(verbena_${name} PROPERTIES
    OUTPUT_NAME verbena-${name} LIBRARY_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/verbena
    LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/abi/exports.map)
  target_link_options(verbena_${name} PRIVATE
    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/abi/exports.map LINKER:-Bsymbolic
    LINKER:--exclude-libs,ALL LINKER:-z,nodelete LINKER:--gc-sections)
  if(NOT VERBENA_SANITIZE)
    target_link_options(verbena_${name} PRIVATE -static-libstdc++ -static-libgcc LINKER:-z,defs)
  endif()
endfunction()
verbena_device_library(device abi/any_link.cpp)
verbena_device_library(roce abi/roce_only.cpp)

add_subdirectory(discovery)
add_dependencies(verbena_device verbena_discovery verbena_roce)
