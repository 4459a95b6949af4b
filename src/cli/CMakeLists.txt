find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

# What is tested apart from the program.
verbena_layer(cli SOURCES demo/workload.cpp json.cpp
  USES verbena_api nlohmann_json::nlohmann_json)

add_executable(verbena
  command_line.cpp console.cpp doctor.cpp findings.cpp interrupt.cpp keygen.cpp main.cpp
  outcome.cpp output_file.cpp receive.cpp run.cpp send.cpp supervisor.cpp
  demo/demo.cpp demo/destination.cpp demo/destination_process.cpp demo/memory.cpp demo/source.cpp)
target_link_libraries(verbena PRIVATE verbena_cli verbena_api verbena_memory verbena_rdma
  verbena_fault_spec CLI11::CLI11)
# These run once, and optimising their libraries' templates would double the time of a build.
set_source_files_properties(command_line.cpp json.cpp PROPERTIES COMPILE_OPTIONS -O0)
target_compile_definitions(verbena PRIVATE VERBENA_VERSION="${PROJECT_VERSION}")
if(TARGET verbena_device)
  add_dependencies(verbena verbena_device)
endif()
