include_guard(GLOBAL)

# Archs are spelled as nvcc does after `sm_`: 87, 110f.
string(REPLACE "." "" KILN_ARCH "$ENV{TORCH_CUDA_ARCH_LIST}")
string(REGEX MATCH "^([0-9]+)([0-9])" KILN_GPU "${KILN_ARCH}")
set(KILN_MAJOR ${CMAKE_MATCH_1})
set(KILN_MINOR ${CMAKE_MATCH_2})

# A rule is a macro. It sees `target` and `source`, and may change the arch lists `sass` and `ptx`.
set(KILN_ARCH_RULES)

# A module calls this with its patch's name when it changes something. The plan names those that never do.
file(WRITE "${CMAKE_BINARY_DIR}/kiln-effects.txt" "")
function(kiln_changed patch)
  file(APPEND "${CMAKE_BINARY_DIR}/kiln-effects.txt" "${patch}\n")
endfunction()

# A rule reads a source only through this, so that an edit needs CMake again only if it changes the words found.
# The pattern has no space, and means the same to Python.
file(WRITE "${CMAKE_BINARY_DIR}/kiln-searches.txt" "")
function(kiln_find_words source pattern out)
  cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY "${CMAKE_SOURCE_DIR}")
  file(READ "${source}" text) # It opens the file once, where STRINGS would twice.
  string(REGEX MATCHALL "${pattern}" words "${text}")
  cmake_path(RELATIVE_PATH source BASE_DIRECTORY "${CMAKE_SOURCE_DIR}")
  file(APPEND "${CMAKE_BINARY_DIR}/kiln-searches.txt" "${pattern} ${source}\n")
  set(${out} "${words}" PARENT_SCOPE)
endfunction()

function(kiln_targets_below folder out)
  get_property(targets DIRECTORY "${folder}" PROPERTY BUILDSYSTEM_TARGETS)
  get_property(subfolders DIRECTORY "${folder}" PROPERTY SUBDIRECTORIES)
  foreach(subfolder IN LISTS subfolders)
    kiln_targets_below("${subfolder}" inner)
    list(APPEND targets ${inner})
  endforeach()
  set(${out} "${targets}" PARENT_SCOPE)
endfunction()

function(kiln_choose_source_archs target source target_codes)
  get_property(options SOURCE "${source}" TARGET_DIRECTORY ${target} PROPERTY COMPILE_OPTIONS)
  set(flag [=[(-gencode|--generate-code)[;= ]arch=compute_[0-9]+[af]?,code=(\[[^]]*]|[a-z0-9_]+)]=])
  string(REGEX MATCHALL ",code=(\\[[^]]*]|[a-z0-9_]+)" codes "${options}")
  string(REGEX MATCHALL "sm_[0-9]+[af]?" sass "${codes};${target_codes}")
  string(REGEX MATCHALL "compute_[0-9]+[af]?" ptx "${codes};${target_codes}")
  foreach(kind sass ptx)
    list(TRANSFORM ${kind} REPLACE ".*_" "")
    list(REMOVE_DUPLICATES ${kind})
  endforeach()
  foreach(rule IN LISTS KILN_ARCH_RULES)
    cmake_language(CALL ${rule})
  endforeach()
  # Written in one form even if no rule spoke, so that equal archs are equal flags.
  string(REGEX REPLACE "${flag}" "" options "${options}")
  list(REMOVE_ITEM options "" "SHELL:" "$<$<COMPILE_LANGUAGE:CUDA>:>")
  list(TRANSFORM sass REPLACE ".+" "-gencode=arch=compute_\\0,code=sm_\\0")
  list(TRANSFORM ptx REPLACE ".+" "-gencode=arch=compute_\\0,code=compute_\\0")
  list(APPEND options ${sass} ${ptx})
  set_property(SOURCE "${source}" TARGET_DIRECTORY ${target} PROPERTY COMPILE_OPTIONS "${options}")
endfunction()

function(kiln_choose_archs)
  kiln_targets_below("${CMAKE_SOURCE_DIR}" targets)
  foreach(target IN LISTS targets)
    get_property(folder TARGET ${target} PROPERTY SOURCE_DIR)
    get_property(sources TARGET ${target} PROPERTY SOURCES)
    list(FILTER sources INCLUDE REGEX "[.]cu$")
    # CMake's own way to ask for archs. They move to the sources, where the rules see them.
    get_property(codes TARGET ${target} PROPERTY CUDA_ARCHITECTURES)
    if(codes MATCHES "^[0-9][0-9]")
      set_property(TARGET ${target} PROPERTY CUDA_ARCHITECTURES OFF)
      list(TRANSFORM codes REPLACE "^([0-9]+[af]?)$" "sm_\\1 compute_\\1")
      list(TRANSFORM codes REPLACE "^(.+)-real$" "sm_\\1")
      list(TRANSFORM codes REPLACE "^(.+)-virtual$" "compute_\\1")
    endif()
    foreach(source IN LISTS sources)
      cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY "${folder}")
      kiln_choose_source_archs(${target} "${source}" "${codes}")
    endforeach()
  endforeach()
endfunction()

# Puts `count` units in the place of each source whose name fits. They include it between `before` and `after`.
function(
  kiln_split
  patch
  name
  count
  before
  after
)
  get_directory_property(targets BUILDSYSTEM_TARGETS)
  foreach(target IN LISTS targets)
    get_property(sources TARGET ${target} PROPERTY SOURCES)
    set(fitting ${sources})
    list(FILTER fitting INCLUDE REGEX "^csrc/(.*/)?${name}[.]cu$")
    foreach(source IN LISTS fitting)
      # torch refuses an op that is registered twice.
      kiln_find_words("${source}" TORCH_LIBRARY registrations)
      if(registrations)
        continue()
      endif()
      cmake_path(GET source STEM stem)
      string(REGEX REPLACE "^csrc/" "" included "${source}")
      list(REMOVE_ITEM sources "${source}")
      foreach(number RANGE 1 ${count})
        set(piece "${CMAKE_SOURCE_DIR}/csrc/pieces/${stem}_${number}.cu")
        set(settings "#define KILN_SOURCE kiln_${stem}\n#define KILN_PIECE ${number}\n#define KILN_PIECES ${count}\n")
        file(CONFIGURE OUTPUT "${piece}" CONTENT "// ${patch}\n${settings}${before}#include \"${included}\"\n${after}")
        foreach(property COMPILE_DEFINITIONS COMPILE_FLAGS COMPILE_OPTIONS INCLUDE_DIRECTORIES)
          get_property(value SOURCE "${source}" PROPERTY ${property})
          set_property(SOURCE "${piece}" PROPERTY ${property} "${value}")
        endforeach()
        set_property(SOURCE "${piece}" APPEND PROPERTY INCLUDE_DIRECTORIES "${CMAKE_SOURCE_DIR}/csrc/pieces")
        list(APPEND sources "${piece}")
      endforeach()
      set_property(TARGET ${target} PROPERTY SOURCES ${sources})
      # Each piece has the source's entry points, and any one copy will do.
      target_link_options(${target} PRIVATE LINKER:--allow-multiple-definition)
      kiln_changed(${patch})
    endforeach()
  endforeach()
endfunction()

file(GLOB kiln_modules "${CMAKE_CURRENT_LIST_DIR}/kiln/*.cmake")
foreach(kiln_module IN LISTS kiln_modules)
  include("${kiln_module}")
endforeach()
cmake_language(DEFER CALL kiln_choose_archs)
