# verbena::c is the library. verbena::verbena adds what its C++ headers need, where C++ is enabled.
include(${CMAKE_CURRENT_LIST_DIR}/verbena-targets.cmake)

if(NOT TARGET verbena::verbena)
  add_library(verbena::verbena INTERFACE IMPORTED)
  target_link_libraries(verbena::verbena INTERFACE verbena::c)
  if(CMAKE_CXX_COMPILER_LOADED)
    target_compile_features(verbena::verbena INTERFACE cxx_std_20)
    # Without it the compiler names the missing header, and the C API still works.
    find_package(tl-expected QUIET)
    target_link_libraries(verbena::verbena INTERFACE $<TARGET_NAME_IF_EXISTS:tl::expected>)
  endif()
endif()
