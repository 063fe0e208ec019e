# Finds nvcc, chooses the GPUs to compile for, and sets `cuda_works`. An nvcc that cannot be used,
# because it is too old or rejects the host's compiler, only costs a warning.
set(cuda_works OFF)
if(NOT LAPA2_CUDA)
  return()
endif()

find_program(nvcc NAMES ${CMAKE_CUDA_COMPILER} $ENV{CUDACXX} nvcc
  HINTS $ENV{CUDA_HOME}/bin PATHS /usr/local/cuda/bin)
if(NOT nvcc)
  return()
endif()

if(CMAKE_CUDA_HOST_COMPILER)
  set(host_compiler -ccbin ${CMAKE_CUDA_HOST_COMPILER})
elseif(DEFINED ENV{CUDAHOSTCXX})
  set(host_compiler -ccbin $ENV{CUDAHOSTCXX})
endif()
set(probe ${CMAKE_CURRENT_BINARY_DIR}/nvcc_probe)
file(WRITE ${probe}.cu
  "#include \"ptx.cuh\"\n#include \"runtime.cuh\"\n"
  "__global__ void kernel(const __grid_constant__ int) { lapa2::start_next_kernel(); }\n"
  "int main() { lapa2::launch_kernel(kernel, 1, 1, 0, nullptr, 0); }\n")
execute_process(
  COMMAND ${nvcc} ${host_compiler} -std=c++17 -arch=sm_90 -I${CMAKE_CURRENT_LIST_DIR}
    ${probe}.cu -o ${probe}
  RESULT_VARIABLE failed OUTPUT_VARIABLE said ERROR_VARIABLE said)
if(failed)
  message(WARNING "${nvcc} cannot compile the CUDA kernels, so GPUs will use Triton:\n${said}")
  return()
endif()

set(cuda_works ON)
set(CMAKE_CUDA_COMPILER ${nvcc})
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  execute_process(COMMAND ${nvcc} --list-gpu-code OUTPUT_VARIABLE known)
  foreach(architecture 80 90 100 120)
    if(known MATCHES "sm_${architecture}\n")
      list(APPEND CMAKE_CUDA_ARCHITECTURES ${architecture}-real)
    endif()
  endforeach()
  list(APPEND CMAKE_CUDA_ARCHITECTURES 90-virtual)  # the PTX serves all other later cards
endif()
