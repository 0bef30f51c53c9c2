configure_file(lmngr-compare ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/lmngr-compare @ONLY)
install(PROGRAMS ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/lmngr-compare TYPE BIN)
