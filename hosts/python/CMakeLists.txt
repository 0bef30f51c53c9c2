# pip builds the module through pyproject.toml. Otherwise only the tests need it, and find it in <build>/python.
if(NOT SKBUILD AND (NOT LMNGR_BUILD_TESTS OR CMAKE_CROSSCOMPILING))
  return()
endif()
if(NOT SKBUILD AND NOT Python_ROOT_DIR)
  set(Python_ROOT_DIR /usr)
endif()
find_package(Python 3.10 COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  message(FATAL_ERROR "The Python package needs the headers of Python 3.10 or later. Install python3-dev or its "
                      "equivalent.")
endif()

Python_add_library(lmngr-python MODULE WITH_SOABI
  native/bootstrap.c native/buffer.c native/cache.c native/collective.c native/context.c native/element.c native/module.c
  native/operand.c native/pool.c native/request.c native/team.c
  native/agent.c native/peer.c native/region.c native/transfer.c)
# The module has its own copy of lmngr and exports none of it, so it cannot clash with another in the process.
target_link_libraries(lmngr-python PRIVATE lmcoll_static)
target_link_options(lmngr-python PRIVATE LINKER:--exclude-libs,ALL LINKER:--as-needed)
set_target_properties(lmngr-python PROPERTIES OUTPUT_NAME _native C_VISIBILITY_PRESET hidden
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/python/lmngr INSTALL_RPATH_USE_LINK_PATH ON)

if(SKBUILD)
  install(TARGETS lmngr-python LIBRARY DESTINATION lmngr COMPONENT python)
else()
  set_target_properties(lmngr-python PROPERTIES PYTHON ${Python_EXECUTABLE})
  file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} lmngr/*.py lmngr/torch/*.py)
  foreach(source ${sources})
    configure_file(${source} ${PROJECT_BINARY_DIR}/python/${source} COPYONLY)
  endforeach()
endif()
