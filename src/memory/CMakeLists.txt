verbena_layer(memory
  SOURCES checksums.cpp features.cpp file.cpp holes.cpp huge_pages.cpp madvise_calls.cpp
    mapping.cpp page_tables.cpp pages.cpp pins.cpp placer.cpp protection.cpp region.cpp
    safe_reader.cpp stand_in.cpp tracker.cpp userfault.cpp zero.cpp zero_scanner.cpp
  USES verbena_base verbena_headers fmt::fmt ${VERBENA_XXHASH})
