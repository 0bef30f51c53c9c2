# The sources of LMNGR_FORWARD and the report, which every front end compiles for its host.
set(DROPIN_REPORT_SOURCES functions.c rules.c rules_parse.c report/file.c report/json.c report/tally.c report/text.c)
list(TRANSFORM DROPIN_REPORT_SOURCES PREPEND ${CMAKE_CURRENT_LIST_DIR}/)
set_source_files_properties(${CMAKE_CURRENT_LIST_DIR}/report/json.c
                            PROPERTIES COMPILE_DEFINITIONS DROPIN_RELEASE="${PROJECT_VERSION}")
