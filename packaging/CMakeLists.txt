include(CMakePackageConfigHelpers)

# All that `cmake --install` needs.
add_custom_target(verbena_product DEPENDS verbena_library)

install(TARGETS verbena_library EXPORT verbena-targets)
install(TARGETS verbena_device verbena_roce verbena_discovery
  LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}/verbena)
install(DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/verbena/sysroot
  DESTINATION ${CMAKE_INSTALL_LIBDIR}/verbena FILE_PERMISSIONS OWNER_READ GROUP_READ WORLD_READ)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/verbena TYPE INCLUDE)
install(FILES ${PROJECT_SOURCE_DIR}/README.md ${PROJECT_SOURCE_DIR}/CONTRIBUTING.md
  ${PROJECT_SOURCE_DIR}/LICENSE TYPE DOC)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/docs ${PROJECT_SOURCE_DIR}/examples TYPE DOC)
configure_file(install_linked_files.cmake.in install_linked_files.cmake @ONLY)
install(SCRIPT ${CMAKE_CURRENT_BINARY_DIR}/install_linked_files.cmake)

set(cmake_folder ${CMAKE_INSTALL_LIBDIR}/cmake/verbena)
install(EXPORT verbena-targets NAMESPACE verbena:: DESTINATION ${cmake_folder})
# A program that was written for one release works with every later one.
write_basic_package_version_file(verbena-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES verbena-config.cmake ${CMAKE_CURRENT_BINARY_DIR}/verbena-config-version.cmake
  DESTINATION ${cmake_folder})

file(RELATIVE_PATH headers_from_libraries
  ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(verbena.pc.in verbena.pc @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/verbena.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

if(VERBENA_COMMAND)
  add_dependencies(verbena_product verbena)
  install(TARGETS verbena)
  install(FILES completion.bash RENAME verbena
    DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions)
endif()

find_program(VERBENA_SCDOC scdoc DOC "Makes the manual pages; without it they are left out")
if(VERBENA_SCDOC)
  foreach(page verbena.1 libverbena.3)
    set(source ${CMAKE_CURRENT_SOURCE_DIR}/${page}.scd)
    add_custom_command(OUTPUT ${page} DEPENDS ${source}
      COMMAND ${VERBENA_SCDOC} < ${source} > ${page})
    add_custom_target(verbena_manual_${page} ALL DEPENDS ${page})
    add_dependencies(verbena_product verbena_manual_${page})
    string(REGEX MATCH ".$" section ${page})
    install(FILES ${CMAKE_CURRENT_BINARY_DIR}/${page}
      DESTINATION ${CMAKE_INSTALL_MANDIR}/man${section})
  endforeach()
  # Each function's name leads to the library's page.
  file(STRINGS ${PROJECT_SOURCE_DIR}/src/api/exports.map exports REGEX "^ +verbena_")
  string(REGEX MATCHALL "verbena_[a-z_]+" functions "${exports}")
  file(CONFIGURE OUTPUT alias.3 CONTENT ".so man3/libverbena.3\n")
  foreach(name IN LISTS functions)
    install(FILES ${CMAKE_CURRENT_BINARY_DIR}/alias.3 RENAME ${name}.3
      DESTINATION ${CMAKE_INSTALL_MANDIR}/man3)
  endforeach()
endif()

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR DEB TGZ)
  set(CPACK_PACKAGE_FILE_NAME verbena-${PROJECT_VERSION}-${CMAKE_SYSTEM_PROCESSOR})
  set(CPACK_PACKAGE_CONTACT "The Verbena project")
  set(CPACK_PACKAGE_DESCRIPTION "Moves a running program's memory to another host, with a pause of \
milliseconds,\nand runs RDMA programs where there is no RDMA hardware. This package has the\n\
command, the software device, the library and its headers.")
  set(CPACK_STRIP_FILES ON)
  set(CPACK_VERBATIM_VARIABLES ON)
  set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
  set(CPACK_DEBIAN_PACKAGE_SECTION net)
  set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
  set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
  set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS_POLICY ">=")
  # The C++ headers include this one. The system's RDMA stack is opened only if it is there.
  set(CPACK_DEBIAN_PACKAGE_DEPENDS libexpected-dev)
  set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "librdmacm1, ibverbs-providers, rdmacm-utils")
  set(CPACK_DEBIAN_PACKAGE_SUGGESTS "perftest, qemu-system-x86")
  include(CPack)
endif()
