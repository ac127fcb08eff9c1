# One program for each folder, named as in test_core. They land beside the CUDA libraries, and find them there.
find_package(GTest REQUIRED)
set(CMAKE_CXX_FLAGS_RELEASE -O1)  # quicker to build, and the tests spend their time in the libraries
if(TURBO_SANITIZE)
  set(CMAKE_CXX_FLAGS_RELEASE -Og)
endif()
set(layers core ops check backends weights cache models engine)
if(TURBO_SANITIZE STREQUAL "thread")  # the others start no thread that these do not
  set(layers core backends engine)
endif()

file(GLOB support CONFIGURE_DEPENDS support/*.cpp)
add_library(test_support STATIC ${support})
target_include_directories(test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(test_support PUBLIC turbo_backends turbo_check GTest::gtest)

foreach(layer ${layers})
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${layer}/*.cpp)
  if(TURBO_SANITIZE STREQUAL "thread")
    list(FILTER sources EXCLUDE REGEX "/engine/(plan|schedule)/")
  endif()
  add_executable(test_${layer} ${sources})
  target_link_libraries(test_${layer} PRIVATE turbo_${layer} test_support GTest::gtest_main)
  add_test(NAME ${layer} COMMAND test_${layer})
  set_tests_properties(${layer} PROPERTIES ENVIRONMENT TURBO_CHECK=1)
endforeach()

add_library(fake_nccl MODULE fakes/nccl.cpp)
target_include_directories(fake_nccl PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(fake_nccl PRIVATE turbo_ops)
add_dependencies(test_backends fake_nccl)

foreach(isa avx2 avx512bw avx512vnni avx512bf16)
  if(TARGET turbo_cpu_${isa})
    add_test(NAME ${isa}_symbols
             COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DISA=${isa} -DLIBRARY=$<TARGET_FILE:turbo_cpu_${isa}>
                     -P ${CMAKE_CURRENT_SOURCE_DIR}/backends/cpu/own_symbols.cmake)
  endif()
endforeach()
