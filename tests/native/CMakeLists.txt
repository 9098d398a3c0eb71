# The core without Python or MPI, under a sanitizer. Ranks are threads, so ThreadSanitizer sees both
# sides of the shared memory.
cmake_minimum_required(VERSION 3.20)
project(hvd_native_tests LANGUAGES CXX)

set(SANITIZERS "address,undefined" CACHE STRING "The value of -fsanitize")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
find_package(Threads REQUIRED)

set(csrc ${CMAKE_CURRENT_SOURCE_DIR}/../../csrc)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp ${csrc}/*.cpp)
list(FILTER sources EXCLUDE REGEX "/csrc/(bindings|transport/mpi)/")
add_executable(native_tests ${sources})
target_include_directories(native_tests PRIVATE ${csrc})
target_precompile_headers(native_tests PRIVATE <algorithm> <chrono> <functional> <map> <memory>
                          <mutex> <string> <thread> <unordered_map> <vector>)
target_compile_definitions(native_tests PRIVATE _GLIBCXX_ASSERTIONS)
target_compile_options(native_tests PRIVATE -g1 -ffp-contract=off -Wall -Wextra -Werror
                       -fsanitize=${SANITIZERS} -fno-sanitize-recover=all)
set_source_files_properties(${csrc}/reduce/reduce.cpp PROPERTIES COMPILE_OPTIONS -fopenmp-simd
                            SKIP_PRECOMPILE_HEADERS ON)
target_link_options(native_tests PRIVATE -fsanitize=${SANITIZERS})
target_link_libraries(native_tests PRIVATE Threads::Threads)
