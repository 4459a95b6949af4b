verbena_layer(api SOURCES api.cpp c_functions.cpp c_report.cpp c_structures.cpp migration.cpp
  USES verbena_migration verbena_qemu)
target_compile_definitions(verbena_api PRIVATE VERBENA_VERSION="${PROJECT_VERSION}")

# What users link: libverbena.so, which shows the two APIs and nothing else.
add_library(verbena_library SHARED $<TARGET_OBJECTS:verbena_api>)
add_library(verbena::c ALIAS verbena_library)
target_include_directories(verbena_library INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(verbena_library PRIVATE verbena_migration verbena_qemu)
target_link_options(verbena_library PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(verbena_library PROPERTIES OUTPUT_NAME verbena EXPORT_NAME c
  SOVERSION 1 VERSION 1.0.0 LINKER_LANGUAGE CXX
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
add_dependencies(verbena_library verbena_api verbena_device)

# The same, with what the C++ headers need. packaging/verbena-config.cmake repeats it for users.
add_library(verbena_cpp INTERFACE)
add_library(verbena::verbena ALIAS verbena_cpp)
target_link_libraries(verbena_cpp INTERFACE verbena_library tl::expected)
target_compile_features(verbena_cpp INTERFACE cxx_std_20)
