# Included in upstream's build. Its library and ggml keep their flags, since they are the speed peer; the programs
# around them are only ever compared by output, and build in a fraction of the time without optimisation.

function(drop_optimisation folder)
    get_directory_property(targets DIRECTORY "${folder}" BUILDSYSTEM_TARGETS)
    foreach(target IN LISTS targets)
        set_property(TARGET ${target} APPEND PROPERTY COMPILE_OPTIONS -O0)
    endforeach()
    get_directory_property(children DIRECTORY "${folder}" SUBDIRECTORIES)
    list(REMOVE_ITEM children "${CMAKE_SOURCE_DIR}/ggml" "${CMAKE_SOURCE_DIR}/src")
    foreach(child IN LISTS children)
        drop_optimisation("${child}")
    endforeach()
endfunction()

cmake_language(DEFER CALL drop_optimisation "${CMAKE_SOURCE_DIR}")
