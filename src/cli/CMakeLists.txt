find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

# What is tested apart from the program.
verbena_layer(cli SOURCES printable.cpp units.cpp USES verbena_base verbena_headers)

add_executable(verbena command_line.cpp console.cpp main.cpp run.cpp)
target_link_libraries(verbena PRIVATE verbena_cli verbena_rdma CLI11::CLI11)
# These run once, and optimising their libraries' templates would double the time of a build.
set_source_files_properties(command_line.cpp PROPERTIES COMPILE_OPTIONS -O0)
target_compile_definitions(verbena PRIVATE VERBENA_VERSION="${PROJECT_VERSION}")
if(TARGET verbena_device)
  add_dependencies(verbena verbena_device)
endif()
