add_library(network-hosts STATIC hosts.c)
add_executable(lmnet-bench main.c)
target_link_libraries(lmnet-bench PRIVATE network-hosts lmcoll)
