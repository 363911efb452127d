# What find_package(ucx) reads. Its paths start from this file, so the installation can be moved.
get_filename_component(UCX_LIBRARIES "${CMAKE_CURRENT_LIST_DIR}/../.." ABSOLUTE)
get_filename_component(UCX_INCLUDE_DIRS "${UCX_LIBRARIES}/../include" ABSOLUTE)

# One library has the symbols of all three. The run path stays when a program is installed, since CMake would
# otherwise drop it, and the program would load the system's UCX.
foreach(_ucx_target ucx::ucp ucx::uct ucx::ucs)
  if(NOT TARGET ${_ucx_target})
    add_library(${_ucx_target} SHARED IMPORTED)
    set_target_properties(${_ucx_target} PROPERTIES
      IMPORTED_LOCATION "${UCX_LIBRARIES}/libucp.so.0"
      IMPORTED_SONAME libucp.so.0
      INTERFACE_INCLUDE_DIRECTORIES "${UCX_INCLUDE_DIRS}"
      INTERFACE_LINK_OPTIONS "LINKER:-rpath,${UCX_LIBRARIES}")
  endif()
endforeach()
unset(_ucx_target)
