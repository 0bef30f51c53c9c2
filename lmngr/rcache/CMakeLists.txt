target_sources(lmngr_objects PRIVATE borrow.c cache.c caches.c hit.c index.c mappings.c miss.c monitor.c owned.c pins.c
                                     releases.c room.c share.c spans.c stable.c views.c watch.c wrappers.c)
