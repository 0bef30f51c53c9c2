target_sources(lmngr_objects PRIVATE blocks.c chunks.c contexts.c list.c lookup.c memory.c poison.c pool.c regions.c registry.c
               settings.c tcache.c)
