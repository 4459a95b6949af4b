cmake_minimum_required(VERSION 3.25)
project(verbena VERSION 0.1.0 LANGUAGES CXX
  DESCRIPTION "Live migration over RDMA, and a software RDMA device")

option(VERBENA_TESTS "Build the tests" OFF)
option(VERBENA_WERROR "Treat warnings as errors" OFF)
set(VERBENA_SANITIZE "" CACHE STRING "Sanitizers to build with, as -fsanitize takes them")

include(cmake/Targets.cmake)

find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
find_package(OpenSSL 3 REQUIRED)
find_package(tl-expected REQUIRED)
# Headers only: the RDMA libraries are opened at run time.
find_path(VERBENA_RDMA_HEADERS rdma/rdma_cma.h REQUIRED)

# Each folder depends only on those above it in this list; docs/architecture.md has the picture.
add_subdirectory(src/base)
add_subdirectory(src/device)
add_subdirectory(src/crypto)
add_subdirectory(src/rdma)
add_subdirectory(src/memory)
add_subdirectory(src/account)
add_subdirectory(src/migration)
add_subdirectory(src/qemu)
add_subdirectory(src/api)
add_subdirectory(src/cli)

add_subdirectory(bench EXCLUDE_FROM_ALL)

if(VERBENA_TESTS)
  enable_testing()
  add_subdirectory(examples)
  add_subdirectory(tests)
endif()
