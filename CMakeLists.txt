cmake_minimum_required(VERSION 3.20.6...3.22.6 FATAL_ERROR)

project(MetalArtifactReduction)

# The repository has no public address yet: SET THESE THREE before submitting to the Extensions Index.
# `make extension` writes the index entry from this file, with the homepage as the repository's address.
set(EXTENSION_HOMEPAGE "https://example.org/SlicerMetalArtifactReduction")
set(EXTENSION_ICONURL "https://example.org/SlicerMetalArtifactReduction/raw/main/Resources/Icons/MetalArtifactReduction.png")
set(EXTENSION_SCREENSHOTURLS "https://example.org/SlicerMetalArtifactReduction/raw/main/Resources/Screenshots/2-compare.png")

set(EXTENSION_CATEGORY "Filtering")
set(EXTENSION_CONTRIBUTORS "The MetalArtifactReduction contributors")
set(EXTENSION_DESCRIPTION "Reduces metal artifacts in CT volumes with the GraphMAR and MARMamba networks, without raw data, and segments metal and bone. Research software, not a medical device.")
set(EXTENSION_DEPENDS "PyTorch")
set(EXTENSION_LICENSE_FILE "${CMAKE_CURRENT_SOURCE_DIR}/LICENSE")

find_package(Slicer REQUIRED)
include(${Slicer_USE_FILE})
include(Packaging/BuildListedFiles.cmake)

add_subdirectory(Logic)
add_subdirectory(GraphMARModule)
add_subdirectory(MARMambaModule)

include(${Slicer_EXTENSION_GENERATE_CONFIG})
include(${Slicer_EXTENSION_CPACK})
