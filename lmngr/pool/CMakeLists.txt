target_sources(lmngr_objects PRIVATE blocks.c chunks.c contexts.c list.c lookup.c memory.c poison.c pool.c regions.c registry.c
               settings.c stash.c)
if(LMNGR_WITH_VERBS)
  target_sources(lmngr_objects PRIVATE devices.c)
endif()
