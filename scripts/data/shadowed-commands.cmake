# For the linter. Where a patch redefines a command, CMake keeps the earlier one under a name with an underscore.
macro(_include file)
endmacro()
macro(_define_extension_target name)
endmacro()
