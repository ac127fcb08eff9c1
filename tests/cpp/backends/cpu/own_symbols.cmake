# Fails if LIBRARY, the kernels for one instruction set, defines a C++ symbol outside their namespace, such as a std::
# template. The linker could give that copy to every caller, and an older processor would die of it.
execute_process(COMMAND ${NM} --defined-only --extern-only ${LIBRARY} OUTPUT_VARIABLE listing COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL " _Z[^\n]*" symbols "${listing}")
if(NOT symbols)
  message(FATAL_ERROR "${LIBRARY} has no symbols to check")
endif()
string(LENGTH ${ISA} length)
list(FILTER symbols EXCLUDE REGEX "5turbo3cpu${length}${ISA}")
if(symbols)
  message(FATAL_ERROR "the ${ISA} kernels share code with the rest of turbo:${symbols}")
endif()
