"""Made-up GPUs and processes, for `--demo` and the tests. A node is a directory that the daemon reads."""

SIMULATOR_VARIABLE = "GPUMEMD_SIMULATOR"
SCENE_FILE = "nvml.json"
SETTINGS_LOG = "settings.log"
