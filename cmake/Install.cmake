# Everything installed finds the rest by relative paths, so the prefix can be chosen late and moved later.
include(CMakePackageConfigHelpers)

# lmngr_install(<run path> <target>... [EXPORT <set>]) passes over the targets that this configuration lacks.
function(lmngr_install run_path)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" EXPORT "")
  if(arg_EXPORT)
    set(export EXPORT ${arg_EXPORT} INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  endif()
  foreach(target ${arg_UNPARSED_ARGUMENTS})
    if(TARGET ${target})
      set_property(TARGET ${target} APPEND PROPERTY INSTALL_RPATH ${run_path})
      # Otherwise CMake pads the build tree's run path with empty entries, which mean the current folder.
      set_target_properties(${target} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON BUILD_WITH_INSTALL_RPATH ON)
      install(TARGETS ${target} ${export})
    endif()
  endforeach()
endfunction()

lmngr_install($ORIGIN lmngr lmcoll lmngr_static lmcoll_static EXPORT lmngr)
lmngr_install($ORIGIN lmngr-mpi-openmpi lmngr-mpi-mpich)
lmngr_install($ORIGIN/${LMNGR_BIN_TO_LIB} lmngr-run lmngr-info lmngr-bench lmcoll-bench lmcoll-bench-mpich)

install(DIRECTORY include/lmngr TYPE INCLUDE)
install(DIRECTORY man/ TYPE MAN)
install(FILES LICENSE TYPE DOC)
install(FILES README.md TYPE DOC OPTIONAL)
install(DIRECTORY docs TYPE DOC OPTIONAL)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/lmngr)
install(EXPORT lmngr NAMESPACE lmngr:: FILE lmngr-targets.cmake DESTINATION ${package_dir})
write_basic_package_version_file(lmngr-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/lmngr-config.cmake ${PROJECT_BINARY_DIR}/lmngr-config-version.cmake DESTINATION ${package_dir})

file(RELATIVE_PATH pc_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
list(JOIN LMNGR_STATIC_LIBS " " pc_static_libs)
foreach(name lmngr lmcoll)
  configure_file(cmake/${name}.pc.in ${name}.pc @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/${name}.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endforeach()
