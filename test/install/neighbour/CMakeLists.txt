cmake_minimum_required(VERSION 3.16)
project(neighbour LANGUAGES CXX)

find_package(Sluice 1000 QUIET)
if(Sluice_FOUND)
  message(FATAL_ERROR "Sluice ${Sluice_VERSION} passed for version 1000")
endif()
find_package(Sluice REQUIRED)
find_package(Sluice REQUIRED)

add_executable(neighbour neighbour.cc)
target_link_libraries(neighbour PRIVATE Sluice::sluice)
