# Each library is compiled once, as <name>_objects, to which its folders add their sources.
function(lmngr_add_objects name)
  add_library(${name}_objects OBJECT)
  set_target_properties(${name}_objects PROPERTIES C_VISIBILITY_PRESET hidden)
  target_link_libraries(${name}_objects PUBLIC Threads::Threads PkgConfig::HWLOC ${CMAKE_DL_LIBS})
  if(LMNGR_WITH_VERBS)
    target_link_libraries(${name}_objects PUBLIC PkgConfig::VERBS)
  endif()
endfunction()

# Links <name>_objects into the shared library <name>, with the symbol versions in <name>.map.
function(lmngr_add_library name)
  add_library(${name} SHARED)
  add_library(lmngr::${name} ALIAS ${name})
  target_link_libraries(${name} PRIVATE ${name}_objects)
  target_include_directories(${name} INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
  target_link_options(${name} PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/${name}.map)
  set_target_properties(${name} PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
endfunction()

# Adds every folder below the current one that has a CMakeLists.txt.
function(lmngr_add_subdirectories)
  file(GLOB lists CONFIGURE_DEPENDS */CMakeLists.txt)
  foreach(list ${lists})
    cmake_path(GET list PARENT_PATH folder)
    add_subdirectory(${folder})
  endforeach()
endfunction()
