verbena_layer(memory
  SOURCES features.cpp file.cpp holes.cpp huge_pages.cpp mapping.cpp page_tables.cpp pages.cpp
    region.cpp safe_reader.cpp userfault.cpp zero.cpp zero_scanner.cpp postcopy/madvise_calls.cpp
    postcopy/outage_fault_handler.cpp postcopy/placer.cpp tracking/checksums.cpp tracking/pins.cpp
    tracking/protection.cpp tracking/tracker.cpp
  USES verbena_base verbena_headers fmt::fmt ${VERBENA_XXHASH})
