set(here ${CMAKE_CURRENT_SOURCE_DIR})
lmngr_test(layers COMMAND ${here}/check ${PROJECT_SOURCE_DIR} ${here}/order)
lmngr_test(layers-mutants COMMAND ${here}/mutants)
