add_executable(example-launched launched.c)
target_link_libraries(example-launched PRIVATE lmcoll)
set_target_properties(example-launched PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
