set(builds "")
foreach(mpi ${LMNGR_DROP_INS})
  if(TARGET lmngr-mpi-${mpi})
    get_target_property(host lmngr-mpi-${mpi} HOST_SONAME)
    string(APPEND builds "{\"${mpi}\", \"${host}\", \"$<TARGET_SONAME_FILE_NAME:lmngr-mpi-${mpi}>\"},")
    list(APPEND drop_ins lmngr-mpi-${mpi})
  endif()
endforeach()
if(NOT builds)
  return()
endif()

add_library(lmngr-select MODULE alias.c choose.c rebind.c select.c ../../hosts/pmpi/object.c)
target_compile_definitions(lmngr-select PRIVATE "RUN_BUILDS=${builds}")
target_link_libraries(lmngr-select PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(lmngr-select PROPERTIES C_VISIBILITY_PRESET hidden)
# In every kind of build its functions must jump to the drop-in's, which look at who called them (hosts/pmpi/fortran.h).
set_source_files_properties(select.c PROPERTIES COMPILE_OPTIONS "-O2;-foptimize-sibling-calls")
# rebind.c writes to the symbol table, which must therefore not share a page with code.
target_link_options(lmngr-select PRIVATE LINKER:-z,separate-code)
if(LMNGR_SANITIZE)
  # It is called as each library starts, which may be before these sanitizers have.
  target_compile_options(lmngr-select PRIVATE -fno-sanitize=address,thread)
  target_link_options(lmngr-select PRIVATE -fno-sanitize=address,thread)
endif()

add_executable(lmngr-run main.c needs.c)
target_compile_definitions(lmngr-run PRIVATE "RUN_BUILDS=${builds}" RUN_SELECTOR="$<TARGET_FILE_NAME:lmngr-select>"
                                             RUN_BIN_TO_LIB="${LMNGR_BIN_TO_LIB}" LMNGR_RELEASE="${PROJECT_VERSION}"
                                             RUN_HAS_COMPONENT=$<TARGET_EXISTS:mca_coll_lmngr>)
add_dependencies(lmngr-run lmngr-select ${drop_ins})
if(TARGET mca_coll_lmngr)
  add_dependencies(lmngr-run mca_coll_lmngr)
endif()

# The selector is part of lmngr-run, and belongs beside the drop-ins.
install(TARGETS lmngr-select LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})

function(lmngr_install_modulefile name modulefile_preloads modulefile_purpose)
  file(RELATIVE_PATH modulefile_to_prefix ${CMAKE_INSTALL_FULL_DATADIR}/modulefiles/${name} ${CMAKE_INSTALL_PREFIX})
  set(file ${PROJECT_BINARY_DIR}/${CMAKE_INSTALL_DATADIR}/modulefiles/${name}/${PROJECT_VERSION})
  configure_file(modulefile.in ${file} @ONLY)
  install(FILES ${file} DESTINATION ${CMAKE_INSTALL_DATADIR}/modulefiles/${name})
endfunction()

lmngr_install_modulefile(lmngr false "lmngr-run, which gives an MPI program faster collectives, and lmngr's libraries")
lmngr_install_modulefile(lmngr-preload true "Gives every MPI program that is started from here lmngr's collectives")
