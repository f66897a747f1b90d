cmake_minimum_required(VERSION 3.18)
project(jax_mxquant_ascend LANGUAGES CXX)

set(XLA_FFI_INCLUDE_DIR "" CACHE PATH "The folder that holds xla/ffi/api/ffi.h (default: jaxlib's)")
if(NOT XLA_FFI_INCLUDE_DIR)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0] + '/include', end='')"
    OUTPUT_VARIABLE XLA_FFI_INCLUDE_DIR
  )
endif()

add_library(handler MODULE src/cann.cc src/handler.cc)
target_compile_features(handler PRIVATE cxx_std_17)
target_compile_options(handler PRIVATE -Wall -Wextra -Werror)
target_include_directories(handler SYSTEM PRIVATE "${XLA_FFI_INCLUDE_DIR}")
target_link_libraries(handler PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(handler PROPERTIES CXX_VISIBILITY_PRESET hidden)
install(TARGETS handler LIBRARY DESTINATION jax_mxquant_ascend)
