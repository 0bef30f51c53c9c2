# Sets DROPIN_SOURCES, which each front end compiles for its own host and links with lmcoll.
include(${CMAKE_CURRENT_LIST_DIR}/report.cmake)
set(DROPIN_SOURCES call.c comm.c datatype.c decode.c gpu.c layout.c move.c network.c predefined.c reduce.c request.c
                   start.c userop.c)
list(TRANSFORM DROPIN_SOURCES PREPEND ${CMAKE_CURRENT_LIST_DIR}/)
list(APPEND DROPIN_SOURCES ${DROPIN_REPORT_SOURCES})
