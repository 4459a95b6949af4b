# Builds against an installed Verbena: cmake -S examples -B build-examples -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.25)
project(verbena_examples LANGUAGES C CXX)

if(PROJECT_IS_TOP_LEVEL)
  find_package(verbena REQUIRED)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

# These embed the engine.
foreach(example move kv_server)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE verbena::verbena)
endforeach()
add_executable(move_c move.c)
target_link_libraries(move_c PRIVATE verbena::c)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  add_executable(kvm_monitor kvm_monitor.c)
  target_link_libraries(kvm_monitor PRIVATE verbena::c)
endif()

# These are plain RDMA programs, for `verbena run`.
add_executable(xrc xrc.c)
add_executable(assumes_order assumes_order.cpp)
foreach(example xrc assumes_order)
  target_link_libraries(${example} PRIVATE ibverbs rdmacm)
endforeach()
