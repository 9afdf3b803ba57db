set(UCM_FUZZ_RUNS 100000 CACHE STRING "How many inputs a fuzzer tries")
set(runs_of_settings ${UCM_FUZZ_RUNS})
set(runs_of_directory ${UCM_FUZZ_RUNS})
math(EXPR runs_of_questions "${UCM_FUZZ_RUNS} / 4")
math(EXPR runs_of_record "${UCM_FUZZ_RUNS} / 4") # each of its inputs checksums a whole record
math(EXPR runs_of_s3 "${UCM_FUZZ_RUNS} / 4")
math(EXPR runs_of_valkey "${UCM_FUZZ_RUNS} / 4")

foreach(parser record settings directory s3 valkey questions)
  # Compiled in every developer's build, so that lint sees it.
  add_library(fuzz_${parser}_object OBJECT fuzz_${parser}.c)
  target_link_libraries(fuzz_${parser}_object PRIVATE ucm_objects)
  if(UCM_FUZZ)
    add_executable(fuzz_${parser})
    target_link_libraries(fuzz_${parser} PRIVATE fuzz_${parser}_object ucm_objects)
    target_link_options(fuzz_${parser} PRIVATE -fsanitize=fuzzer)
    add_test(NAME fuzz_${parser}
             COMMAND fuzz_${parser} -seed=1 -runs=${runs_of_${parser}} -max_len=128 -len_control=0
                     -dict=${CMAKE_CURRENT_SOURCE_DIR}/words.dict)
  endif()
endforeach()
