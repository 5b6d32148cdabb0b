# find_package(Sluice) defines the target Sluice::sluice.
if(TARGET Sluice::sluice)
  return()
endif()

# Past any link, such as the one from /lib to /usr/lib.
get_filename_component(_sluice_lib "${CMAKE_CURRENT_LIST_DIR}" REALPATH)
get_filename_component(_sluice_lib "${_sluice_lib}/../.." ABSOLUTE)

add_library(Sluice::sluice SHARED IMPORTED)
set_target_properties(Sluice::sluice PROPERTIES
  IMPORTED_LOCATION "${_sluice_lib}/libsluice.so"
  IMPORTED_SONAME libsluice.so
  INTERFACE_COMPILE_FEATURES cxx_std_20
  INTERFACE_INCLUDE_DIRECTORIES "${_sluice_lib}/sluice/include"
  INTERFACE_LINK_DIRECTORIES "${_sluice_lib}/sluice"
  INTERFACE_LINK_LIBRARIES "${_sluice_lib}/sluice/libsluice_abseil.so")
unset(_sluice_lib)
