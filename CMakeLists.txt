cmake_minimum_required(VERSION 3.20)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS pyproject.toml)
file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(ucm VERSION ${version} LANGUAGES C)

option(UCM_DEVELOPER "Build the tests, the example and the benchmarks; warnings are errors" OFF)
option(UCM_FUZZ "Build the fuzzers; needs Clang" OFF)
set(UCM_SANITIZE "" CACHE STRING "Sanitizers, such as address;undefined or thread")
set(UCM_BUNDLED_PACKAGES "" CACHE STRING "Debian packages whose licences a wheel must carry")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_definitions(_GNU_SOURCE)
add_compile_options(-Wall -Wextra -Wshadow -Wconversion -Wstrict-prototypes -Wmissing-prototypes)
if(UCM_DEVELOPER)
  add_compile_options(-Werror)
endif()
foreach(sanitizer IN LISTS UCM_SANITIZE)
  add_compile_options(-fsanitize=${sanitizer} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${sanitizer})
endforeach()
if(UCM_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link)
endif()

find_package(Threads REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto SSL)
find_package(SQLite3 3.31 REQUIRED)

# The tests link these objects directly, to reach what the shared library hides.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.c)
add_library(ucm_objects OBJECT ${sources})
target_include_directories(ucm_objects PUBLIC include src)
target_link_libraries(ucm_objects PUBLIC Threads::Threads OpenSSL::Crypto OpenSSL::SSL
                                         SQLite::SQLite3 ${CMAKE_DL_LIBS})

# Linked in where there is an archive, so that no host needs it. It cannot be opened at run time as
# libcurl is: its soname and its structs differ between distributions.
find_path(HIREDIS_INCLUDE_DIR hiredis/hiredis.h)
find_library(HIREDIS_LIBRARY NAMES libhiredis.a hiredis)
if(HIREDIS_INCLUDE_DIR AND HIREDIS_LIBRARY)
  target_compile_definitions(ucm_objects PUBLIC UCM_HAS_HIREDIS=1)
  target_include_directories(ucm_objects SYSTEM PUBLIC ${HIREDIS_INCLUDE_DIR})
  target_link_libraries(ucm_objects PUBLIC ${HIREDIS_LIBRARY})
  target_link_options(ucm_objects PUBLIC LINKER:--exclude-libs,libhiredis.a)
else()
  target_compile_definitions(ucm_objects PUBLIC UCM_HAS_HIREDIS=0)
  message(STATUS "Building without the tier Valkey, which needs libhiredis-dev")
endif()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set_source_files_properties(src/base/kernels_simd.c PROPERTIES COMPILE_OPTIONS -march=armv8-a+crc)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(simd -mavx2 -mfma -mf16c)
  set(wide_simd -mavx512f -mavx512dq)
endif()
set_source_files_properties(src/sparse/kernels_simd.c src/rope/attend_simd.c
                            PROPERTIES COMPILE_OPTIONS "${simd};-ffp-contract=fast")
set_source_files_properties(src/codec/kernels_simd.c
                            PROPERTIES COMPILE_OPTIONS "${simd};-O3;-fno-trapping-math")
set_source_files_properties(src/codec/kernels_plain.c PROPERTIES COMPILE_OPTIONS -fno-tree-vectorize)
set_source_files_properties(src/rope/attend_wide.c
                            PROPERTIES COMPILE_OPTIONS "${simd};${wide_simd};-ffp-contract=fast")

add_library(ucmkv SHARED)
target_link_libraries(ucmkv PRIVATE ucm_objects)
target_include_directories(ucmkv PUBLIC include)

if(SKBUILD)
  install(TARGETS ucmkv LIBRARY DESTINATION ucm)
  foreach(package IN LISTS UCM_BUNDLED_PACKAGES)
    file(REAL_PATH /usr/share/doc/${package}/copyright licence)
    install(FILES ${licence} DESTINATION ${SKBUILD_METADATA_DIR}/licenses RENAME ${package})
  endforeach()
else()
  set_target_properties(ucmkv PROPERTIES SOVERSION 1)
  include(GNUInstallDirs)
  install(TARGETS ucmkv)
  install(DIRECTORY include/ucm TYPE INCLUDE)

  # Relative to itself, because `cmake --install --prefix` comes after this is written.
  file(RELATIVE_PATH to_includes ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig
       ${CMAKE_INSTALL_FULL_INCLUDEDIR})
  file(CONFIGURE OUTPUT ucmkv.pc @ONLY CONTENT [[
libdir=${pcfiledir}/..
includedir=${pcfiledir}/@to_includes@

Name: ucmkv
Description: A persistent KV cache for LLM servers
Version: @PROJECT_VERSION@
Cflags: -I${includedir}
Libs: -L${libdir} -lucmkv
]])
  install(FILES ${PROJECT_BINARY_DIR}/ucmkv.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endif()

enable_testing()
if(UCM_DEVELOPER OR UCM_FUZZ)
  add_subdirectory(tests/fuzz)
endif()

if(UCM_DEVELOPER)
  # Named as the driver is, so that the library's dlopen finds it once a program has linked it.
  add_library(stand_in_driver SHARED harness/stand_in_driver.c)
  set_target_properties(stand_in_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                                                   C_VISIBILITY_PRESET default)
  target_include_directories(stand_in_driver PUBLIC . include src)
  target_link_libraries(stand_in_driver PRIVATE Threads::Threads)

  add_subdirectory(tests/c)

  add_executable(round_trip examples/round_trip.c)
  target_link_libraries(round_trip PRIVATE ucmkv)
  add_test(NAME example COMMAND round_trip ${CMAKE_BINARY_DIR}/example-store)
  if(NOT UCM_SANITIZE AND NOT CMAKE_CROSSCOMPILING)
    add_test(NAME installed COMMAND ${PROJECT_SOURCE_DIR}/tests/c/installed.sh ${PROJECT_BINARY_DIR})
  endif()

  add_library(ucm_tier_flat MODULE examples/tier/flat.c)
  target_include_directories(ucm_tier_flat PRIVATE include)

  add_executable(cache_load bench/store/cache_load.c)
  target_link_libraries(cache_load PRIVATE ucmkv Threads::Threads)
  add_executable(device_calls bench/store/device_calls.c)
  target_link_libraries(device_calls PRIVATE ucmkv stand_in_driver)
endif()
