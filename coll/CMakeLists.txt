target_sources(lmcoll_objects PRIVATE
  call.c check.c choose.c connect.c context.c engine.c exchange.c failure.c hierarchy.c location.c pipeline.c plan.c
  recurring.c request.c run.c scratch.c settings.c short.c team.c tuner.c wait.c)
target_compile_options(lmcoll_objects PRIVATE -fno-plt)
lmngr_add_subdirectories()
lmngr_add_library(lmcoll)
