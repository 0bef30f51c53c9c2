target_sources(lmngr_objects PRIVATE cache.c hit.c index.c mappings.c miss.c monitor.c owned.c pins.c ranges.c
                                     releases.c room.c shmat.c spans.c watch.c)
