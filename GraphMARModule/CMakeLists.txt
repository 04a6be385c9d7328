build_listed_files(GraphMARModule WITH_GENERIC_TESTS)

if(BUILD_TESTING)
  slicer_add_python_unittest(SCRIPT GraphMARModule.py)
endif()
