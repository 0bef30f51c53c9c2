# Everything installed finds the rest by relative paths, so the prefix can be chosen late and moved later.
include(CMakePackageConfigHelpers)

lmngr_install($ORIGIN lmngr lmnet lmcoll lmngr_static lmnet_static lmcoll_static EXPORT lmngr)
lmngr_install($ORIGIN/${LMNGR_BIN_TO_LIB} lmngr-run lmngr-info lmngr-bench lmcoll-bench lmcoll-bench-mpich)

install(DIRECTORY include/lmngr TYPE INCLUDE)
install(DIRECTORY man/ TYPE MAN)
install(FILES LICENSE TYPE DOC)
install(FILES README.md CHANGELOG.md TYPE DOC OPTIONAL)
install(DIRECTORY docs TYPE DOC OPTIONAL)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/lmngr)
install(EXPORT lmngr NAMESPACE lmngr:: FILE lmngr-targets.cmake DESTINATION ${package_dir})
write_basic_package_version_file(lmngr-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/lmngr-config.cmake ${PROJECT_BINARY_DIR}/lmngr-config-version.cmake DESTINATION ${package_dir})

file(RELATIVE_PATH pc_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
list(JOIN LMNGR_STATIC_LIBS " " pc_static_libs)
foreach(name lmngr lmngr-transfer lmcoll)
  configure_file(cmake/${name}.pc.in ${name}.pc @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/${name}.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endforeach()
