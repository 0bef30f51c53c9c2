cmake_minimum_required(VERSION 3.20)
project(switch LANGUAGES C)

# Within lmngr's own build there is nothing to find.
if(NOT TARGET lmngr::lmcoll)
  find_package(lmngr 0.2 REQUIRED)
endif()
add_compile_definitions(_GNU_SOURCE)

add_library(switch-module MODULE module.c)
target_link_libraries(switch-module PRIVATE lmngr::lmcoll)
set_target_properties(switch-module PROPERTIES OUTPUT_NAME switch C_VISIBILITY_PRESET hidden
                                               LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

add_executable(switch-demo demo.c switch.c)
target_link_libraries(switch-demo PRIVATE lmngr::lmcoll)
set_target_properties(switch-demo PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
