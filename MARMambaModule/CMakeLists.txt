build_listed_files(MARMambaModule WITH_GENERIC_TESTS)

if(BUILD_TESTING)
  slicer_add_python_unittest(SCRIPT MARMambaModule.py)
endif()
