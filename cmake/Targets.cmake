# Each library is compiled once, as <name>_objects, to which its folders add their sources.
function(lmngr_add_objects name)
  add_library(${name}_objects OBJECT)
  set_target_properties(${name}_objects PROPERTIES C_VISIBILITY_PRESET hidden)
  target_link_libraries(${name}_objects PUBLIC Threads::Threads PkgConfig::HWLOC ${CMAKE_DL_LIBS})
endfunction()

# Makes of <name>_objects the shared library <name>, with the symbol versions in <name>.map, and <name>_static.
# A second argument names the library that it builds on.
function(lmngr_add_library name)
  add_library(${name} SHARED)
  target_link_libraries(${name} PRIVATE ${name}_objects)
  set(map ${PROJECT_BINARY_DIR}/${name}.map)
  configure_file(${PROJECT_SOURCE_DIR}/cmake/${name}.map ${map} @ONLY)
  target_link_options(${name} PRIVATE LINKER:--version-script=${map})
  set_target_properties(${name} PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0 LINK_DEPENDS ${map})

  add_library(${name}_static STATIC $<TARGET_OBJECTS:${name}_objects>
                                    $<TARGET_PROPERTY:${name}_objects,INTERFACE_SOURCES>)
  set_target_properties(${name}_static PROPERTIES OUTPUT_NAME ${name})
  if(ARGN)
    target_link_libraries(${name} PUBLIC ${ARGN})
    target_link_libraries(${name}_static INTERFACE ${ARGN}_static)
  else()
    target_link_libraries(${name}_static INTERFACE ${LMNGR_STATIC_LIBS})
  endif()

  foreach(target ${name} ${name}_static)
    add_library(lmngr::${target} ALIAS ${target})
    target_include_directories(${target} INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
  endforeach()
endfunction()

# Adds every folder below the current one that has a CMakeLists.txt.
function(lmngr_add_subdirectories)
  file(GLOB lists CONFIGURE_DEPENDS */CMakeLists.txt)
  foreach(list ${lists})
    cmake_path(GET list PARENT_PATH folder)
    add_subdirectory(${folder})
  endforeach()
endfunction()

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
