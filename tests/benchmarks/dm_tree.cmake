# SBX needs dm-tree, which has no wheel for Python 3.15. Its build then downloads only what is not installed.
set(USE_SYSTEM_ABSEIL ON CACHE BOOL "")
set(USE_SYSTEM_PYBIND11 ON CACHE BOOL "")
