turbo_layer(cpu SOURCES *.cpp NEEDS turbo_ops)

# Compiles kernels/ into the namespace turbo::cpu::<isa>, with the flags that follow.
function(turbo_cpu_kernels isa)
  file(GLOB sources CONFIGURE_DEPENDS kernels/*.cpp)
  add_library(turbo_cpu_${isa} STATIC ${sources})
  target_include_directories(turbo_cpu_${isa} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_compile_definitions(turbo_cpu_${isa} PRIVATE TURBO_KERNEL_ISA=${isa})
  target_compile_options(turbo_cpu_${isa} PRIVATE $<$<CONFIG:Release>:-O3> ${ARGN})
  target_link_libraries(turbo_cpu PRIVATE turbo_cpu_${isa})
endfunction()

turbo_cpu_kernels(scalar)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # Generic tuning splits unaligned loads in two, for the sake of processors older than AVX2.
  turbo_cpu_kernels(avx2 -mavx2 -mfma -mf16c -mtune=haswell)
endif()
