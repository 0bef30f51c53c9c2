target_sources(lmcoll_objects PRIVATE
  team/failure.c team/hierarchy.c team/settings.c team/team.c
  schedule/accumulate.c schedule/call.c schedule/check.c schedule/choose.c schedule/huge_pages.c schedule/mismatch.c
  schedule/pipeline.c schedule/run.c schedule/schedule.c schedule/scratch.c schedule/stages.c
  progress/blocking.c progress/matching.c progress/queue.c progress/request.c progress/tagged.c progress/thread.c
  progress/wait.c
  create/agreement.c create/bootstrap.c create/connect.c create/context.c create/create.c create/location.c
  create/ports.c create/shrink.c)
target_compile_options(lmcoll_objects PRIVATE -fno-plt)
lmngr_add_subdirectories()
lmngr_add_library(lmcoll lmnet)
