cmake_minimum_required(VERSION 3.20)
project(bedplate_cpu LANGUAGES NONE)

set(WHAT_TO_INSTALL
    "  Debian, Ubuntu:  sudo apt install g++ python3-dev\n"
    "  Fedora, RHEL:    sudo dnf install gcc-c++ python3-devel\n"
    "  macOS:           xcode-select --install\n"
    "                   brew install libomp\n"
    "                   export OpenMP_ROOT=$(brew --prefix libomp)\n")

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(FATAL_ERROR "bedplate-cpu needs a C++20 compiler, and found none. Install one:\n"
                      ${WHAT_TO_INSTALL})
endif()
enable_language(CXX)

find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
find_package(OpenMP COMPONENTS CXX)
if(NOT Python_Development.Module_FOUND OR NOT OpenMP_CXX_FOUND)
  message(FATAL_ERROR "bedplate-cpu needs Python's headers and OpenMP. Install them:\n"
                      ${WHAT_TO_INSTALL})
endif()
find_package(nanobind CONFIG REQUIRED)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

option(BEDPLATE_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
if(BEDPLATE_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

nanobind_add_module(_native NOMINSIZE
  native/executor.cpp native/module.cpp native/program.cpp native/storage.cpp native/system.cpp)
target_link_libraries(_native PRIVATE OpenMP::OpenMP_CXX)

# Add levels from the lowest up: where two have a copy of the same inline function, the linker
# keeps the first.
function(add_level name)
  add_library(${name} OBJECT native/kernels/level.cpp)
  target_compile_definitions(${name} PRIVATE BEDPLATE_LEVEL=${name})
  target_compile_options(${name} PRIVATE
    -Wall -Wextra -ffp-contract=off -fno-math-errno -fno-strict-aliasing ${ARGN}
    $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)  # GCC's own intrinsics trip it
  target_link_libraries(_native PRIVATE ${name})
endfunction()

set(BEDPLATE_AMX_EMULATION "" CACHE FILEPATH "A header that stands in for AMX's instructions")

include(CheckCXXSourceCompiles)
add_level(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(AVX2 -mavx2 -mfma -mf16c)
  set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_level(avx2 ${AVX2})
  set(CMAKE_REQUIRED_FLAGS -mavxvnni)
  check_cxx_source_compiles("int main() { asm(\"{vex} vpdpwssd %ymm0, %ymm0, %ymm0\"); }" HAS_AVX2_VNNI)
  if(HAS_AVX2_VNNI)
    add_level(avx2_vnni ${AVX2} -mavxvnni)
    target_compile_definitions(_native PRIVATE BEDPLATE_HAS_AVX2_VNNI)
  endif()
  add_level(avx512 ${AVX512})
  add_level(avx512_vnni ${AVX512} -mavx512vnni)
  set(CMAKE_REQUIRED_FLAGS "")
  check_cxx_source_compiles("int main() { asm(\"tdpbf16ps %tmm2, %tmm1, %tmm0\"); }" HAS_AMX)
  if(HAS_AMX)
    add_level(amx ${AVX512} -mavx512vnni)
    target_compile_definitions(_native PRIVATE BEDPLATE_HAS_AMX)
    if(BEDPLATE_AMX_EMULATION)
      target_compile_definitions(amx PRIVATE BEDPLATE_AMX="${BEDPLATE_AMX_EMULATION}")
      target_compile_definitions(_native PRIVATE BEDPLATE_EMULATES_AMX)
    else()
      target_compile_definitions(amx PRIVATE BEDPLATE_AMX="amx_instructions.h")
    endif()
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  # GCC's first scheduling pass moves every load of a tile to the top, and then spills the sums.
  set(NEON -DBEDPLATE_NEON $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  add_level(neon ${NEON} -march=armv8-a)
  add_level(neon_dotprod ${NEON} -march=armv8.2-a+dotprod)
  set(CMAKE_REQUIRED_FLAGS -march=armv8.2-a+dotprod+i8mm+bf16)
  check_cxx_source_compiles("int main() { asm(\"usmmla v0.4s, v1.16b, v2.16b\"); }" HAS_I8MM)
  if(HAS_I8MM)
    add_level(neon_i8mm ${NEON} -march=armv8.2-a+dotprod+i8mm)
    add_level(neon_bf16 ${NEON} -march=armv8.2-a+dotprod+i8mm+bf16)
    target_compile_definitions(_native PRIVATE BEDPLATE_HAS_I8MM)
  endif()
endif()

install(TARGETS _native LIBRARY DESTINATION bedplate_cpu)
