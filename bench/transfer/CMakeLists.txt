if(LMNGR_BUILD_TESTS)
  add_library(bench-transfer-bare MODULE bare.c)
  set_target_properties(bench-transfer-bare PROPERTIES PREFIX "" OUTPUT_NAME bare C_VISIBILITY_PRESET default
                                                       LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
endif()
