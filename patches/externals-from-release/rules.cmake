macro(include kiln_file)
  # gersemi: ignore
  if("${kiln_file}" MATCHES "(^|/)external_projects/[^/]+$")
    kiln_changed(externals-from-release)
  else()
    _include("${kiln_file}" ${ARGN})
  endif()
endmacro()
