include(CheckCXXCompilerFlag)

turbo_layer(cpu SOURCES *.cpp NEEDS turbo_ops)

# Compiles kernels into the namespace turbo::cpu::<isa>, if the compiler has every flag, and defines TURBO_HAS_<isa>.
function(turbo_cpu_kernels isa)
  cmake_parse_arguments(kernels "" "" "SOURCES;FLAGS" ${ARGN})
  if(kernels_FLAGS)
    list(JOIN kernels_FLAGS " " flags)
    check_cxx_compiler_flag("${flags}" TURBO_COMPILES_${isa})
    if(NOT TURBO_COMPILES_${isa})
      return()
    endif()
  endif()
  file(GLOB sources CONFIGURE_DEPENDS ${kernels_SOURCES})
  add_library(turbo_cpu_${isa} STATIC ${sources})
  target_link_libraries(turbo_cpu_${isa} PRIVATE turbo_core)
  target_compile_definitions(turbo_cpu_${isa} PRIVATE TURBO_KERNEL_ISA=${isa})
  target_compile_options(turbo_cpu_${isa} PRIVATE $<$<CONFIG:Release>:-O3> ${kernels_FLAGS})
  target_link_libraries(turbo_cpu PRIVATE turbo_cpu_${isa})
  string(TOUPPER ${isa} name)
  target_compile_definitions(turbo_cpu PRIVATE TURBO_HAS_${name})
endfunction()

turbo_cpu_kernels(scalar SOURCES kernels/*.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # Generic tuning splits unaligned loads in two, for the sake of processors older than AVX2.
  set(avx2 -mavx2 -mfma -mf16c -mtune=haswell)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  turbo_cpu_kernels(avx2 SOURCES kernels/*.cpp kernels/rounded/integers.cpp FLAGS ${avx2})
  if(TURBO_SANITIZE)  # the same source again, whose unrolled loops take minutes to instrument
    return()
  endif()
  turbo_cpu_kernels(avx512bw SOURCES kernels/*.cpp kernels/rounded/integers.cpp FLAGS ${avx512})
  # Each extension replaces only the products that use it.
  turbo_cpu_kernels(avx512vnni SOURCES kernels/rounded/integers.cpp FLAGS ${avx512} -mavx512vnni)
  turbo_cpu_kernels(avx512bf16 SOURCES kernels/rounded/bf16.cpp FLAGS ${avx512} -mavx512bf16)
endif()
