find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

function(find_python_package name result)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
      "import importlib.util; print(importlib.util.find_spec('${name}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed ERROR_QUIET)
  if(failed)
    message(FATAL_ERROR "The extension needs ${name}, which ${Python_EXECUTABLE} cannot find")
  endif()
  set(${result} ${folder} PARENT_SCOPE)
endfunction()

find_python_package(pybind11 pybind11_folder)
find_package(pybind11 CONFIG REQUIRED PATHS ${pybind11_folder} NO_DEFAULT_PATH)

# Plain paths, because find_package(Torch) would tie the build to that torch's CUDA version.
# The target version, 2.10, hides whatever lies outside the stable ABI.
find_python_package(torch torch_folder)
add_library(stable_torch INTERFACE)
target_include_directories(stable_torch SYSTEM INTERFACE ${torch_folder}/include)
target_include_directories(stable_torch INTERFACE . ../kernels)
target_compile_definitions(stable_torch INTERFACE TORCH_TARGET_VERSION=0x020a000000000000ULL)
target_link_directories(stable_torch INTERFACE ${torch_folder}/lib)
target_link_libraries(stable_torch INTERFACE torch_cpu ${CMAKE_DL_LIBS})

pybind11_add_module(_C NO_EXTRAS module.cpp op.cpp layers.cpp)
target_link_libraries(_C PRIVATE stable_torch cpu_kernels)
target_compile_definitions(_C PRIVATE
  LAPA2_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
# torch is imported first and so is already loaded. The one used for the build may be gone.
set_target_properties(_C PROPERTIES SKIP_BUILD_RPATH ON)

if(TARGET cuda_kernels)
  list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "(.+)-real" "sm_\\1" OUTPUT_VARIABLE targets)
  list(TRANSFORM targets REPLACE "(.+)-virtual" "compute_\\1 (PTX)")
  list(JOIN targets ", " targets)
  target_link_libraries(_C PRIVATE cuda_kernels)
  target_compile_definitions(_C PRIVATE
    LAPA2_CUDA_VERSION="${CMAKE_CUDA_COMPILER_VERSION}" LAPA2_CUDA_ARCHITECTURES="${targets}")
endif()
