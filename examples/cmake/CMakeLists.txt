# A project outside Sluice's tree. Copy this folder, then:
#
#   cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build
#   build/fit_wave
cmake_minimum_required(VERSION 3.16)
project(fit_wave LANGUAGES CXX)

find_package(Sluice 0.1 REQUIRED)

add_executable(fit_wave fit_wave.cc)
target_link_libraries(fit_wave PRIVATE Sluice::sluice)
