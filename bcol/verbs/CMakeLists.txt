target_sources(lmcoll_objects PRIVATE choose.c endpoint.c link.c mailbox.c memory.c message.c peer.c queue.c rail.c
                                      watch.c)
target_compile_definitions(lmcoll_objects PRIVATE BCOL_HAS_VERBS)
