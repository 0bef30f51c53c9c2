add_library(simulator OBJECT measure.c simulator.c)

# The listing builds schedules itself, by functions that the shared library hides.
add_executable(lmcoll-scale listing.c main.c)
target_link_libraries(lmcoll-scale PRIVATE simulator lmcoll_static)
