// As much of CUDA's driver as Triton needs to load a kernel and launch it. It notes the last launch, and runs nothing.
#include <stdint.h>
#include <string.h>

typedef struct {
  unsigned grid[3], block[3], shared;
  void* stream;
} Config;

int sizes[16];      // of the kernel's parameters, which the caller sets; then zeros
int64_t noted[24];  // the grid, the block, the stream, and from 8 on the parameters

int cuLaunchKernelEx(const Config* config, void* function, void** parameters, void** extra) {
  memset(noted, 0, sizeof noted);
  for (int i = 0; i < 3; ++i) noted[i] = config->grid[i], noted[3 + i] = config->block[i];
  noted[6] = (int64_t)config->stream;
  for (int i = 0; sizes[i]; ++i) memcpy(&noted[8 + i], parameters[i], sizes[i]);
  return 0;
}

int cuCtxGetCurrent(void** context) { return *context = noted, 0; }
int cuModuleLoadData(void** module, const void* image) { return *module = noted, 0; }
int cuModuleGetFunction(void** function, void* module, const char* name) { return *function = noted, 0; }
int cuPointerGetAttribute(uint64_t* address, int attribute, uint64_t pointer) { return *address = pointer, 0; }
int cuDeviceGetAttribute(int* value, int attribute, int device) { return *value = 227 * 1024, 0; }
int cuFuncGetAttribute(int* value, int attribute, void* function) { return *value = attribute ? 0 : 1024, 0; }

#define NOTHING(name) int name() { return 0; }
NOTHING(cuDeviceGet) NOTHING(cuDevicePrimaryCtxRetain) NOTHING(cuCtxSetCurrent) NOTHING(cuGetErrorString)
NOTHING(cuFuncSetCacheConfig) NOTHING(cuFuncSetAttribute) NOTHING(cuCtxGetLimit) NOTHING(cuCtxSetLimit)
NOTHING(cuModuleUnload) NOTHING(cuCtxGetDevice) NOTHING(cuDriverGetVersion)
