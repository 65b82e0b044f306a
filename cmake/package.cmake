# What `cmake --install` gives C and C++ programs: the library, its headers, and the files by which
# CMake and pkg-config find them. The installation can be moved as a whole.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_directory ${CMAKE_INSTALL_LIBDIR}/cmake/bitkiln)
install(TARGETS bitkiln EXPORT bitkiln)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/bitkiln TYPE INCLUDE)
install(EXPORT bitkiln NAMESPACE bitkiln:: FILE bitkiln-config.cmake
        DESTINATION ${package_directory})
write_basic_package_version_file(bitkiln-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/bitkiln-config-version.cmake DESTINATION ${package_directory})

file(RELATIVE_PATH includes_from_pkgconfig
     ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
file(CONFIGURE OUTPUT bitkiln.pc @ONLY CONTENT [[
libdir=${pcfiledir}/..
includedir=${pcfiledir}/@includes_from_pkgconfig@

Name: bitkiln
Description: The linear layers of quantized language models, on CPUs and NVIDIA GPUs
Version: @PROJECT_VERSION@
Cflags: -I${includedir}
Libs: -L${libdir} -lbitkiln
]])
install(FILES ${PROJECT_BINARY_DIR}/bitkiln.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

# A wheel holds the headers beside the library.
if(SKBUILD)
  install(DIRECTORY ${PROJECT_SOURCE_DIR}/include DESTINATION bitkiln COMPONENT python)
endif()
