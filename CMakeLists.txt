cmake_minimum_required(VERSION 3.20)
project(hvd LANGUAGES CXX)

option(HVD_WARNINGS_AS_ERRORS "Fail the build on a compiler warning" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_package(Threads REQUIRED)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

# Nothing here links to MPI or to a framework: they are found in the process at run time.
file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS csrc/*.cpp)
list(FILTER core_sources EXCLUDE REGEX "/csrc/bindings/python/")
add_library(hvd_core STATIC ${core_sources})
target_include_directories(hvd_core PUBLIC csrc)
target_link_libraries(hvd_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
# A fused multiply-add rounds differently, and only some hosts have one. A switch that missed a kind
# of collective would move no data. A small call enters Python and libc dozens of times, which is
# quicker without the PLT.
target_compile_options(hvd_core PUBLIC -ffp-contract=off -fno-plt -Wall -Wextra -Wshadow -Werror=switch
                       $<$<BOOL:${HVD_WARNINGS_AS_ERRORS}>:-Werror>)
# Lets the kernels vectorise, selects included. They run with floating-point exceptions masked.
set_source_files_properties(csrc/reduce/reduce.cpp PROPERTIES
                            COMPILE_OPTIONS "-fopenmp-simd;-fno-trapping-math")

file(GLOB binding_sources CONFIGURE_DEPENDS csrc/bindings/python/*.cpp)
pybind11_add_module(_core NO_EXTRAS ${binding_sources})
target_link_libraries(_core PRIVATE hvd_core)
target_compile_definitions(_core PRIVATE HVD_VERSION="${SKBUILD_PROJECT_VERSION_FULL}")
install(TARGETS _core DESTINATION hvd)

add_subdirectory(csrc/cuda)
