# Fails if an object built for one instruction set defines a symbol outside that set's namespace.
# The linker could give such a function to callers on a CPU that lacks those instructions.
execute_process(COMMAND ${NM} --defined-only --extern-only ${OBJECTS}
                OUTPUT_VARIABLE listing COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL " [A-Za-z] _Z[^\n]+" symbols "${listing}")
if(NOT symbols)
  message(FATAL_ERROR "no symbols in ${OBJECTS}")
endif()
string(LENGTH ${ISA} length)
list(FILTER symbols EXCLUDE REGEX " _ZZ?NK?7bitkiln3cpu${length}${ISA}")
if(symbols)
  message(FATAL_ERROR "code for ${ISA} could be shared: ${symbols}")
endif()
