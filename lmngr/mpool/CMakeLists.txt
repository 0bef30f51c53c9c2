target_sources(lmngr_objects PRIVATE allocator.c arena.c collapse.c components.c fork.c registry.c)
