find_program(LMNGR_PYTHON python3 REQUIRED)
set(here ${CMAKE_CURRENT_SOURCE_DIR})
lmngr_test(tools-dev COMMAND ${LMNGR_PYTHON} ${here}/test_dev.py)
lmngr_test(tools-report COMMAND ${LMNGR_PYTHON} ${here}/test_report.py)
