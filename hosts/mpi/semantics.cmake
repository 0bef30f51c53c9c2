# Sets DROPIN_SOURCES, which each front end compiles for its own host and links with lmcoll.
include(${CMAKE_CURRENT_LIST_DIR}/report.cmake)
set(DROPIN_SOURCES blocks.c bootstrap.c call.c comm.c datatype.c decode.c errors.c gpu.c layout.c litter.c move.c
                   network.c nodes.c policy.c predefined.c reduce.c request.c size.c start.c team.c topology.c userop.c
                   work.c)
list(TRANSFORM DROPIN_SOURCES PREPEND ${CMAKE_CURRENT_LIST_DIR}/)
list(APPEND DROPIN_SOURCES ${DROPIN_REPORT_SOURCES})
