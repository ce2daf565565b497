"""A made-up NVIDIA driver: a real libnvidia-ml.so.1, which nvidia-ml-py loads and calls."""

from tests.support import processes

# It has three GPUs. The second is another job's, and the third gives no PCI address.
SOURCE = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
enum { SUCCESS = 0, NOT_SUPPORTED = 3, NO_PERMISSION = 4, DRIVER_NOT_LOADED = 9 };
struct PciInfo { char legacy[16]; unsigned numbers[5]; char bus_id[32]; };
static int indices[] = {0, 1, 2};
extern "C" {
int nvmlInitWithFlags(unsigned) { return getenv("NO_DRIVER") ? DRIVER_NOT_LOADED : SUCCESS; }
int nvmlShutdown() { return SUCCESS; }
int nvmlSystemGetDriverVersion(char* text, unsigned) { strcpy(text, "580.1"); return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned* count) { *count = 3; return SUCCESS; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, int** gpu) {
  *gpu = &indices[index];
  return index == 1 ? NO_PERMISSION : SUCCESS;
}
int nvmlDeviceGetUUID(int* gpu, char* text, unsigned) { sprintf(text, "GPU-%d", *gpu); return SUCCESS; }
int nvmlDeviceGetPciInfo_v3(int* gpu, PciInfo* info) {
  strcpy(info->bus_id, "00000000:0A:00.0");
  return *gpu == 2 ? NOT_SUPPORTED : SUCCESS;
}
int nvmlDeviceGetMemoryInfo(int* gpu, unsigned long long* total) {
  *total = (40ull - 8 * *gpu) << 30;
  return SUCCESS;
}
int nvmlDeviceGetCudaComputeCapability(int* gpu, int* major, int* minor) {
  *major = 8, *minor = 3 * *gpu;
  return SUCCESS;
}
}
"""


def fake_driver(folder):
    """Builds the library in `folder`, and returns the variable under which a process finds it."""
    (folder / "nvml.cc").write_text(SOURCE)
    processes.run(["c++", "-shared", "-fPIC", "nvml.cc", "-o", "libnvidia-ml.so.1"], cwd=folder)
    return {"LD_LIBRARY_PATH": str(folder)}
