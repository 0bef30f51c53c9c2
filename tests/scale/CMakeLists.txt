add_executable(scale-simulated simulated.c)
target_link_libraries(scale-simulated PRIVATE coll-harness simulator)
lmngr_test(scale-simulated COMMAND scale-simulated every_ costs_ team_of_1024)
lmngr_test(scale-simulated-4096 COMMAND scale-simulated team_of_4096)
# It takes over 4 GiB.
set_tests_properties(scale-simulated-4096 PROPERTIES RESOURCE_LOCK memory)

lmngr_test(scale-tool COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/tool.sh $<TARGET_FILE:lmcoll-scale>)
