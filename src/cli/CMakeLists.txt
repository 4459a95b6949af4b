find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(LibArchive REQUIRED)
find_package(ZLIB REQUIRED)

# What is tested apart from the program.
verbena_layer(cli SOURCES demo/workload.cpp output/json.cpp
  USES verbena_api nlohmann_json::nlohmann_json)
verbena_layer(unpack
  SOURCES unpack/decompress.cpp unpack/guest_file.cpp unpack/libvirt.cpp unpack/scratch_file.cpp
  USES verbena_qemu LibArchive::LibArchive ZLIB::ZLIB)

add_executable(verbena command_line.cpp main.cpp
  commands/child.cpp commands/connect_wait.cpp commands/doctor.cpp commands/host_checks.cpp
  commands/inspect.cpp commands/interrupt.cpp commands/send_guest.cpp
  commands/keygen.cpp commands/receive.cpp commands/reporting.cpp commands/run.cpp
  commands/receive_file.cpp commands/send.cpp commands/send_stream.cpp commands/supervisor.cpp
  commands/tunnel.cpp
  output/axis.cpp output/chart.cpp output/console.cpp output/output_file.cpp output/report_page.cpp
  demo/demo.cpp demo/destination.cpp demo/destination_process.cpp demo/memory.cpp demo/source.cpp)
target_link_libraries(verbena PRIVATE verbena_cli verbena_tunnel verbena_unpack verbena_fault_spec
  CLI11::CLI11)
target_compile_definitions(verbena PRIVATE VERBENA_VERSION="${PROJECT_VERSION}")
add_dependencies(verbena verbena_device)
set_target_properties(verbena PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
# These run once, and optimising their libraries' templates would double the time of a build.
set_source_files_properties(command_line.cpp output/json.cpp PROPERTIES COMPILE_OPTIONS -O0)
