target_sources(lmngr_objects PRIVATE alloc.c allocator.c allocators.c arena.c components.c extents.c fork.c
                                     pieces.c registry.c)
