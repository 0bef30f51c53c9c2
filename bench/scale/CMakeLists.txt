add_library(simulator OBJECT measure.c simulator.c)
target_link_libraries(simulator PUBLIC lmcoll)

add_executable(lmcoll-scale main.c)
target_link_libraries(lmcoll-scale PRIVATE simulator)
