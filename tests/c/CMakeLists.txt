find_library(CMOCKA cmocka REQUIRED)

add_library(test_support OBJECT support.c faults.c)
target_link_libraries(test_support PUBLIC ucm_objects ${CMOCKA})

set(suites answers concurrent_writers hangs pool damaged_files budget eviction file_index store
           data_path hand_off faults cuda arguments head_splits config key kernels sparse rope
           offload guard clauses codec compression encryption max_age admission shared_mount)
# It starts some ten thousand threads, which takes ThreadSanitizer minutes.
if(NOT "thread" IN_LIST UCM_SANITIZE)
  list(PREPEND suites fault_sweep)
endif()

foreach(suite IN LISTS suites)
  add_executable(test_${suite} test_${suite}.c)
  target_link_libraries(test_${suite} PRIVATE test_support ucm_objects)
  add_test(NAME ${suite} COMMAND test_${suite})
  set_tests_properties(${suite} PROPERTIES TIMEOUT 600)
endforeach()
target_link_libraries(test_cuda PRIVATE stand_in_driver)
