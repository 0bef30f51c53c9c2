# A project of its own that uses lmngr: installed, or fetched if LMNGR_URL names a git repository.
# tests/package/check copies it out of the tree, together with examples/.
cmake_minimum_required(VERSION 3.20)
project(consumer LANGUAGES C)

if(LMNGR_URL)
  include(FetchContent)
  FetchContent_Declare(lmngr GIT_REPOSITORY ${LMNGR_URL} GIT_TAG main)
  FetchContent_MakeAvailable(lmngr)
else()
  find_package(lmngr 0.1 REQUIRED)
endif()

add_executable(shared main.c)
target_link_libraries(shared PRIVATE lmngr::lmcoll)
add_executable(static main.c)
target_link_libraries(static PRIVATE lmngr::lmcoll_static)
add_executable(blocks examples/pool/blocks.c)
target_link_libraries(blocks PRIVATE lmngr::lmngr)
find_package(Threads REQUIRED)
add_executable(collectives examples/coll/collectives.c)
target_link_libraries(collectives PRIVATE lmngr::lmcoll Threads::Threads)
