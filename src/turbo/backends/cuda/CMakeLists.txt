# One source, built into one library for each architecture.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cu)
set_source_files_properties(entry.cu PROPERTIES COMPILE_DEFINITIONS TURBO_BUILD_ID="${build_id}")
set_source_files_properties(sample.cu PROPERTIES COMPILE_OPTIONS --fmad=false)

foreach(arch ${turbo_cuda_archs})
  string(REGEX MATCH "[0-9]+" number ${arch})
  set(library turbo_cuda_${arch})
  add_library(${library} MODULE ${sources})
  # sm_90a's code runs on Hopper alone. The others also carry PTX, for later cards.
  if(arch STREQUAL "sm_90a")
    set_target_properties(${library} PROPERTIES CUDA_ARCHITECTURES 90a-real)
  else()
    set_target_properties(${library} PROPERTIES CUDA_ARCHITECTURES ${number})
  endif()
  target_compile_definitions(${library} PRIVATE TURBO_CUDA_ARCH=${number})
  target_compile_options(${library} PRIVATE --expt-relaxed-constexpr -Wno-deprecated-gpu-targets -Xcompiler=-Wall,-Wextra
                         -Xfatbin=-compress-all $<$<BOOL:${TURBO_WERROR}>:-Werror=all-warnings>)
  target_link_libraries(${library} PRIVATE turbo_ops Cutlass::Cutlass)
  target_link_options(${library} PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map,-z,nodelete)
  install(TARGETS ${library} DESTINATION turbo)
endforeach()
