# Defines lmngr::lmngr, lmngr::lmnet and lmngr::lmcoll, and the same with _static.
include("${CMAKE_CURRENT_LIST_DIR}/lmngr-targets.cmake")
