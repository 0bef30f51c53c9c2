target_sources(lmngr_objects PRIVATE budget.c collapse.c error.c fork.c numa.c options.c process.c ranges.c topology.c)
target_compile_definitions(lmngr_objects PRIVATE LMI_VERSION="${PROJECT_VERSION}")
