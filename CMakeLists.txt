cmake_minimum_required(VERSION 3.25)
project(verbena VERSION 0.1.0 LANGUAGES CXX
  DESCRIPTION "Live migration over RDMA, and a software RDMA device")

option(VERBENA_COMMAND "Build the verbena command" ${PROJECT_IS_TOP_LEVEL})
option(VERBENA_INSTALL "Install and package Verbena" ${PROJECT_IS_TOP_LEVEL})
option(VERBENA_TESTS "Build the tests" OFF)
option(VERBENA_WERROR "Treat warnings as errors" OFF)
set(VERBENA_SANITIZE "" CACHE STRING "Sanitizers to build with, as -fsanitize takes them")

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release)
  endif()
  # The same under every prefix, so that an installation can be moved.
  if(NOT DEFINED CMAKE_INSTALL_LIBDIR)
    set(CMAKE_INSTALL_LIBDIR lib)
  endif()
endif()
include(GNUInstallDirs)
include(cmake/Targets.cmake)

find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
find_package(OpenSSL 3 REQUIRED)
find_package(tl-expected REQUIRED)
find_library(VERBENA_XXHASH xxhash REQUIRED)
find_library(VERBENA_ZSTD zstd REQUIRED)
# Static, since the device may need only glibc.
find_library(VERBENA_LIBDEFLATE libdeflate.a REQUIRED)
# Headers only: the RDMA libraries are opened at run time.
find_path(VERBENA_RDMA_HEADERS rdma/rdma_cma.h REQUIRED)
find_path(VERBENA_VALGRIND_HEADERS valgrind/valgrind.h REQUIRED)

# Each folder depends only on those before it in this list; docs/architecture.md has the picture.
foreach(layer base device compression crypto rdma memory stats session migration qemu tunnel api)
  add_subdirectory(src/${layer})
endforeach()
if(VERBENA_COMMAND)
  add_subdirectory(src/cli)
endif()
if(VERBENA_INSTALL)
  add_subdirectory(packaging)
endif()

if(PROJECT_IS_TOP_LEVEL)
  add_subdirectory(bench EXCLUDE_FROM_ALL)
endif()
if(VERBENA_TESTS)
  enable_testing()
  add_subdirectory(examples EXCLUDE_FROM_ALL)
  add_subdirectory(tests)
endif()
