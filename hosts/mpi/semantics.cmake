# Sets DROPIN_SOURCES, which each front end compiles for its own host and links with lmcoll.
set(DROPIN_SOURCES
    base/deferred.c base/errors.c base/functions.c base/network.c
    report/file.c report/json.c report/tally.c report/text.c
    datatype/datatype.c datatype/decode.c datatype/layout.c datatype/predefined.c
    comm/bootstrap.c comm/comm.c comm/nodes.c comm/team.c comm/topology.c
    work/blocks.c work/move.c work/reduce.c work/userop.c work/work.c
    forward/policy.c forward/rules.c forward/rules_parse.c forward/size.c
    call/blocking.c call/request.c
    start/gpu.c start/start.c start/watchdog.c)
list(TRANSFORM DROPIN_SOURCES PREPEND ${CMAKE_CURRENT_LIST_DIR}/)
set_source_files_properties(${CMAKE_CURRENT_LIST_DIR}/report/json.c
                            PROPERTIES COMPILE_DEFINITIONS DROPIN_RELEASE="${PROJECT_VERSION}")
