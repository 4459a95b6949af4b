# The second preload, and the tree of files that it shows in /sys and /dev.
add_library(verbena_discovery SHARED
  file_calls.cpp generated_files.cpp loader_calls.cpp network_calls.cpp tree.cpp)
target_include_directories(verbena_discovery PRIVATE ${PROJECT_SOURCE_DIR}/src)
# It runs in every process, and before a sanitizer has started. Its dlopen must end in a tail call.
target_compile_options(verbena_discovery PRIVATE -O2 -foptimize-sibling-calls -fno-sanitize=all
  -fno-exceptions -fno-delete-null-pointer-checks -U_FORTIFY_SOURCE -U_GLIBCXX_ASSERTIONS)
target_link_options(verbena_discovery PRIVATE -fno-sanitize=all LINKER:--as-needed LINKER:-z,defs)
set(folder ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/verbena)
set_target_properties(verbena_discovery PROPERTIES OUTPUT_NAME verbena-discovery
  LIBRARY_OUTPUT_DIRECTORY ${folder} CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)

# put(FOLDER name=text...) makes files of one line.
function(put place)
  foreach(entry IN LISTS ARGN)
    string(REGEX MATCH "([^=]*)=(.*)" entry "${entry}")
    file(CONFIGURE OUTPUT ${folder}/sysroot${place}/${CMAKE_MATCH_1} CONTENT "${CMAKE_MATCH_2}\n")
  endforeach()
endfunction()

function(link place target)
  get_filename_component(parent ${folder}/sysroot${place} DIRECTORY)
  file(MAKE_DIRECTORY ${parent})
  file(CREATE_LINK ${target} ${folder}/sysroot${place} SYMBOLIC)
endfunction()

# The values are those of verbs/device.cpp. generated_files.cpp replaces the ones that vary. The
# links form no cycle, so the tree survives a copy that follows them.
set(home /sys/devices/verbena)
set(guid 0276:6572:6265:6e61)
put(${home}/infiniband/verbena0
  "node_type=1: CA" node_guid=${guid} sys_image_guid=${guid} node_desc=verbena0
  fw_ver=${PROJECT_VERSION})
put(${home}/infiniband/verbena0/ports/1
  "state=4: ACTIVE" "phys_state=5: LinkUp" "rate=100 Gb/sec (4X EDR)" link_layer=Ethernet
  lid=0x0 sm_lid=0x0 sm_sl=0 lid_mask_count=0 cap_mask=0x04010000 pkeys/0=0xffff
  gids/0=0000:0000:0000:0000:0000:0000:0000:0001 gids/1=0000:0000:0000:0000:0000:ffff:7f00:0001
  "gid_attrs/types/0=RoCE v2" "gid_attrs/types/1=RoCE v2" gid_attrs/ndevs/0=lo gid_attrs/ndevs/1=lo)
put(${home}/infiniband_verbs/uverbs_verbena0 ibdev=verbena0 abi_version=1 dev=1:3)
put(${home}/adapter numa_node=-1 local_cpus=1 local_cpulist=0 net/lo/ifindex=1 net/lo/dev_port=0)
put(/sys/class/infiniband_verbs abi_version=6)
put(/dev/infiniband uverbs_verbena0= rdma_cm=)
foreach(entry infiniband/verbena0 infiniband_verbs/uverbs_verbena0)
  link(/sys/class/${entry} ../../devices/verbena/${entry})
  link(${home}/${entry}/device ../../adapter)
endforeach()
