# Finds nvcc, chooses the GPUs to compile for, and sets `cuda_works`. An nvcc that cannot be used,
# because it is too old or rejects the host's compiler, only costs a warning.
set(cuda_works OFF)
if(NOT LAPA2_CUDA)
  return()
endif()

# pip puts its nvcc in site-packages. That folder is off the path of an isolated build.
if(Python_EXECUTABLE)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
      "import site; print(*site.getsitepackages(), site.getusersitepackages(), sep=';', end='')"
    OUTPUT_VARIABLE sites)
  list(TRANSFORM sites APPEND /nvidia/cu*/bin)
  file(GLOB from_pip ${sites})
endif()
find_program(nvcc NAMES ${CMAKE_CUDA_COMPILER} $ENV{CUDACXX} nvcc
  HINTS $ENV{CUDA_HOME}/bin ${from_pip} PATHS /usr/local/cuda/bin)
if(NOT nvcc)
  return()
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES $ENV{CUDAARCHS})
endif()
if(DEFINED CMAKE_CUDA_ARCHITECTURES)
  list(FILTER CMAKE_CUDA_ARCHITECTURES EXCLUDE REGEX "^[1-7][0-9](-.*)?$")
  if(NOT CMAKE_CUDA_ARCHITECTURES)
    message(WARNING "The CUDA kernels need compute capability 8.0, so these GPUs will use Triton")
    return()
  endif()
else()
  execute_process(COMMAND ${nvcc} --list-gpu-code OUTPUT_VARIABLE known ERROR_QUIET)
  foreach(architecture 80 90 100 120)
    if(known MATCHES "sm_${architecture}\n")
      list(APPEND CMAKE_CUDA_ARCHITECTURES ${architecture}-real)
    endif()
  endforeach()
  list(APPEND CMAKE_CUDA_ARCHITECTURES 90-virtual)  # the PTX serves all other later cards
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
if(failed AND "$ENV{LAPA2_REQUIRE_KERNELS}" STREQUAL 1)
  message(FATAL_ERROR "${nvcc} cannot compile the CUDA kernels:\n${said}")
elseif(failed)
  message(WARNING "${nvcc} cannot compile the CUDA kernels, so GPUs will use Triton:\n${said}")
  return()
endif()

set(cuda_works ON)
set(CMAKE_CUDA_COMPILER ${nvcc})
