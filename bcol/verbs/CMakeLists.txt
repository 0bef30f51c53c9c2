target_sources(lmcoll_objects PRIVATE
  choose.c describe.c endpoint.c host.c join.c link.c liveness.c lock.c mailbox.c memory.c message.c news.c nodes.c
  peer.c queue.c rail.c service.c settings.c trial.c)
target_compile_definitions(lmcoll_objects PRIVATE BCOL_HAS_VERBS)
