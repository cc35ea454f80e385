/* Stands in for the CUDA runtime, the driver, cuBLAS and NCCL. Kernels are logged and not run. */
#define _GNU_SOURCE
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* The card. A test may change its memory between commands. */

static int setting(const char *name, int usual) { return getenv(name) ? atoi(getenv(name)) : usual; }
#define SM setting("NULL_GPU_SM", 90)
#define DRIVER setting("NULL_GPU_DRIVER", 13000)
#define MEMORY ((size_t)setting("NULL_GPU_GIB", 80) << 30)
#define CONTEXT_MEMORY ((size_t)600 << 20)
#define SHARED_MEMORY (SM == 90 ? 232448 : SM == 80 ? 166912 : SM == 75 ? 65536 : 101376)
#define OLDEST_SM 75

static int visible_gpus(void) {
  const char *names = getenv("CUDA_VISIBLE_DEVICES") ?: "0";
  int count = *names != 0;
  while (*names) count += *names++ == ',';
  return count;
}

static int attribute(int which) {
  switch (which) {
    case cudaDevAttrMaxThreadsPerBlock: case cudaDevAttrMaxBlockDimX: case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return INT32_MAX;
    case cudaDevAttrMaxGridDimY: case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 49152;
    case cudaDevAttrWarpSize: case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
    case cudaDevAttrMaxRegistersPerBlock: case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrClockRate: return 1980000;
    case cudaDevAttrMultiProcessorCount: return SM == 90 ? 132 : 108;
    case cudaDevAttrMemoryClockRate: return 2619000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    case cudaDevAttrL2CacheSize: return 50 << 20;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrComputeCapabilityMajor: return SM / 10;
    case cudaDevAttrComputeCapabilityMinor: return SM % 10;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return SHARED_MEMORY + 1024;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return SHARED_MEMORY;
    default: return 0;
  }
}

/* The log, a line for each call. It is kept only while somebody records. */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static FILE *log_stream;
static char *log_text;
static size_t log_size;

static void note(const char *format, ...) {
  va_list values;
  va_start(values, format);
  pthread_mutex_lock(&lock);
  if (log_stream) vfprintf(log_stream, format, values), fputc('\n', log_stream);
  pthread_mutex_unlock(&lock);
  va_end(values);
}

/* The lines since the last call. */
const char *null_gpu_take_log(void) {
  static char *taken;
  pthread_mutex_lock(&lock);
  if (log_stream) fclose(log_stream);
  free(taken);
  taken = log_text ?: strdup("");
  log_stream = open_memstream(&log_text, &log_size);
  pthread_mutex_unlock(&lock);
  return taken;
}

/* Devices. As in CUDA, a process that was forked after the first call cannot use them. */

static pid_t owner;
static __thread int device;
static __thread cudaError_t last_error;
#define USE if ((owner = owner ?: getpid()) != getpid()) return last_error = cudaErrorInitializationError;

cudaError_t cudaGetDeviceCount(int *count) {
  if (DRIVER < CUDART_VERSION / 1000 * 1000) return cudaErrorInsufficientDriver;
  if (!visible_gpus()) return cudaErrorNoDevice;
  USE *count = visible_gpus();
  return 0;
}
cudaError_t cudaGetDevice(int *index) { USE *index = device; return 0; }
cudaError_t cudaSetDevice(int index) { USE device = index; return 0; }
cudaError_t cudaDriverGetVersion(int *version) { *version = DRIVER; return 0; }
cudaError_t cudaPeekAtLastError(void) { return last_error; }
cudaError_t cudaGetLastError(void) { cudaError_t error = last_error; last_error = 0; return error; }
cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int _) { *value = attribute(which); return 0; }

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *card, int index) {
  *card = (struct cudaDeviceProp){
    .uuid.bytes = {index + 1}, .totalGlobalMem = MEMORY, .major = SM / 10, .minor = SM % 10, .warpSize = 32,
    .multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount), .maxBlocksPerMultiProcessor = 32,
    .maxThreadsPerBlock = 1024, .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {INT32_MAX, 65535, 65535},
    .maxThreadsPerMultiProcessor = 2048, .regsPerBlock = 65536, .regsPerMultiprocessor = 65536,
    .sharedMemPerBlock = 49152, .sharedMemPerBlockOptin = SHARED_MEMORY, .l2CacheSize = 50 << 20,
    .sharedMemPerMultiprocessor = SHARED_MEMORY + 1024, .memoryBusWidth = 5120, .unifiedAddressing = 1,
  };
  sprintf(card->name, "Null %s", SM == 90 ? "H100" : SM == 80 ? "A100" : SM == 70 ? "V100" : "GPU");
  return 0;
}

/* Memory. The device's is address space that the host cannot touch. */

static struct { char *start; size_t size; int is_host; } blocks[1 << 16];
static int block_count;
static size_t used;
/* What reading from the device gives: for a single bool, and whether anything else is noise or zeros. */
int null_gpu_bool = 1, null_gpu_noise = 0;

static void *allocate(size_t size, int is_host) {
  int number = __sync_fetch_and_add(&block_count, 1), access = is_host ? PROT_READ | PROT_WRITE : PROT_NONE;
  blocks[number].size = size, blocks[number].is_host = is_host;
  return blocks[number].start = mmap(0, size + 1, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

static int block_of(const char *pointer) {
  for (int number = block_count - 1; number >= 0; number--) {
    char *start = blocks[number].start;
    if (start && pointer >= start && pointer <= start + blocks[number].size) return number;
  }
  return -1;
}

cudaError_t cudaMalloc(void **pointer, size_t size) {
  USE if (used + size + CONTEXT_MEMORY > MEMORY) return note("full %zu", size), last_error = cudaErrorMemoryAllocation;
  used += size, *pointer = allocate(size, 0);
  return 0;
}

cudaError_t cudaFree(void *pointer) {
  USE int number = block_of(pointer);
  if (number >= 0) used -= blocks[number].size, munmap(pointer, blocks[number].size + 1), blocks[number].start = 0;
  return 0;
}

cudaError_t cudaHostAlloc(void **pointer, size_t size, unsigned _) { USE *pointer = allocate(size, 1); return 0; }
cudaError_t cudaMemGetInfo(size_t *left, size_t *all) { USE *all = MEMORY, *left = MEMORY - used - CONTEXT_MEMORY; return 0; }

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *found, const void *pointer) {
  int number = block_of(pointer), type = number < 0 ? 0 : blocks[number].is_host ? 1 : 2;
  *found = (struct cudaPointerAttributes){.type = type, .device = device};
  return 0;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t _) {
  USE note("copy %zu", size);
  if (kind != cudaMemcpyDeviceToHost) return 0;
  memset(to, size == 1 && null_gpu_bool, size);
  /* As floats they are about 0.01, and as integers huge. */
  for (uint32_t word = 0; null_gpu_noise && word < size / 4; word++)
    ((uint32_t *)to)[word] = 0x3C000000 | word * word * 2654435761u >> 9;
  return 0;
}
cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
  return cudaMemcpyAsync(to, from, size, kind, 0);
}

/* Streams and events. */

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *most) { *least = 0, *most = -5; return 0; }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned _, int __) { USE *stream = malloc(8); return 0; }
cudaError_t cudaStreamIsCapturing(cudaStream_t _, enum cudaStreamCaptureStatus *status) { *status = 0; return 0; }
int capture_info(void *_, int *status) __asm__("cudaStreamGetCaptureInfo");
int capture_info(void *_, int *status) { *status = 0; return 0; }
cudaError_t cudaStreamSynchronize(cudaStream_t _) { USE note("sync stream"); return 0; }
cudaError_t cudaDeviceSynchronize(void) { USE note("sync device"); return 0; }
cudaError_t cudaEventSynchronize(cudaEvent_t _) { USE note("sync event"); return 0; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned _) { USE *event = (void *)8; return 0; }
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t _, cudaEvent_t __) { *milliseconds = 5; return 0; }

/* Launches. */

#define KERNEL_SLOTS (1 << 19)
static struct { const void *function; const char *name; } kernels[KERNEL_SLOTS];
static __thread struct { dim3 grid, block; size_t shared; void *stream; } call;

static size_t slot_of(const void *function) {
  size_t slot = (size_t)function * 0x9E3779B97F4A7C15ull >> 45;
  while (kernels[slot].function && kernels[slot].function != function) slot = (slot + 1) % KERNEL_SLOTS;
  return slot;
}

static cudaError_t launch(const char *name, dim3 grid) {
  USE note("launch %s", name ?: "?");
  if (SM < OLDEST_SM) return last_error = cudaErrorNoKernelImageForDevice;
  if (!grid.x || !grid.y || !grid.z || grid.y > 65535 || grid.z > 65535) return last_error = cudaErrorInvalidConfiguration;
  return 0;
}

void __cudaRegisterFunction(void **_, const char *function, char *__, const char *name) {
  size_t slot = slot_of(function);
  kernels[slot].function = function, kernels[slot].name = name;
}
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void *stream) {
  call.grid = grid, call.block = block, call.shared = shared, call.stream = stream;
  return 0;
}
cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, void **stream) {
  *grid = call.grid, *block = call.block, *shared = call.shared, *stream = call.stream;
  return 0;
}
cudaError_t __cudaGetKernel(const void **kernel, const void *function) { *kernel = function; return 0; }
cudaError_t __cudaLaunchKernel(const void *function, dim3 grid) { return launch(kernels[slot_of(function)].name, grid); }
cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **_, size_t shared, cudaStream_t __) {
  return __cudaLaunchKernel(function, grid);
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *function, void **_) {
  return __cudaLaunchKernel(function, config->gridDim);
}
cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *found, const void *_) {
  *found = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = SM, .binaryVersion = SM};
  return 0;
}
cudaError_t cudaFuncSetAttribute(const void *_, enum cudaFuncAttribute which, int value) {
  return which == cudaFuncAttributeMaxDynamicSharedMemorySize && value > SHARED_MEMORY ? last_error = 1 : 0;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *count, const void *f, int b, size_t s, unsigned g) {
  *count = 2;
  return 0;
}

/* The driver, for Triton. */

static int succeed(void) { return 0; }
cudaError_t cudaGetDriverEntryPointByVersion(
  const char *name, void **function, unsigned _, unsigned long long __, enum cudaDriverEntryPointQueryResult *result
) {
  *function = dlsym(RTLD_DEFAULT, name) ?: succeed;
  if (result) *result = 0;
  return 0;
}
int cuDeviceGetCount(int *count) { *count = visible_gpus(); return 0; }
int cuDeviceGet(int *handle, int index) { *handle = index; return 0; }
int cuCtxGetDevice(int *index) { *index = device; return 0; }
int cuDriverGetVersion(int *version) { *version = DRIVER; return 0; }
int cuDeviceGetAttribute(int *value, int which) { *value = attribute(which); return 0; }
int cuCtxGetCurrent(void **context) { *context = (void *)8; return 0; }
int cuDevicePrimaryCtxGetState(int index, unsigned *flags, int *active) { *flags = 0, *active = owner && index == device; return 0; }
int cuModuleLoad(void **module, const char *path) { *module = (void *)8; return access(path, R_OK) ? 301 : 0; }
int cuModuleLoadData(void **module) { *module = (void *)8; return 0; }
int cuModuleGetFunction(void **function, void *_, const char *name) { *function = strdup(name); return 0; }
int cuFuncGetAttribute(int *value, int which) { *value = which == 0 ? 1024 : which == 4 ? 32 : 0; return 0; }
int cuPointerGetAttribute(void **found, int _, void *pointer) { *found = pointer; return block_of(pointer) < 0; }
int cuGetErrorString(int _, const char **text) { *text = "refused by the null GPU"; return 0; }
int cuLaunchKernel(char *name, unsigned x, unsigned y, unsigned z) { return launch(name, (dim3){x, y, z}); }
int cuLaunchKernelEx(dim3 *grid, char *name) { return launch(name, *grid); }

/* cuBLAS and NCCL. A product counts as one launch. */

int cublasCreate_v2(void **handle) { *handle = malloc(8); return 0; }
int cublasLtMatmulAlgoGetHeuristic(void *h, void *o, void *a, void *b, void *c, void *d, void *p, int n, void *result, int *found) {
  memset(result, 0, 96), *found = 1;
  return 0;
}
#define PRODUCT(name) int name(void) { note("launch " #name); return 0; }
PRODUCT(cublasGemmEx) PRODUCT(cublasSgemm_v2) PRODUCT(cublasLtMatmul) PRODUCT(cublasGemmStridedBatchedEx)
PRODUCT(cublasSgemmStridedBatched) PRODUCT(cublasSgemv_v2) PRODUCT(cublasSdot_v2) PRODUCT(cublasDotEx)

int ncclGetUniqueId(void *id) { memset(id, 1, 128); return 0; }
int ncclCommInitRankConfig(void **communicator) { *communicator = malloc(8); return 0; }
int ncclCommGetAsyncError(void *_, int *error) { *error = 0; return 0; }
#define COLLECTIVE(name) \
  int nccl##name(void *from, void *to, size_t count, int type) { note("nccl " #name " %zu type %d", count, type); return 0; }
COLLECTIVE(AllReduce) COLLECTIVE(AllGather) COLLECTIVE(ReduceScatter) COLLECTIVE(Reduce) COLLECTIVE(Broadcast)
int ncclBcast(void *buffer, size_t count, int type) { return ncclBroadcast(buffer, buffer, count, type); }

/* Calls that only need to succeed. The label spares each its declaration in the header. */

#define STUB(name, body) int stub_##name(void) __asm__(#name); int stub_##name(void) { body return 0; }
#define IN_USE(name) STUB(name, USE)
#define NOTHING(name) STUB(name, )
IN_USE(cudaEventRecord) IN_USE(cudaEventRecordWithFlags) IN_USE(cudaEventQuery) IN_USE(cudaEventDestroy)
IN_USE(cudaStreamWaitEvent) IN_USE(cudaStreamQuery) IN_USE(cudaHostRegister) IN_USE(cudaHostUnregister)
IN_USE(cudaFreeHost) IN_USE(cudaMemsetAsync)
NOTHING(cudaThreadExchangeStreamCaptureMode) NOTHING(cuInit) NOTHING(cuCtxSetCurrent) NOTHING(cuCtxGetLimit)
NOTHING(cuCtxSetLimit) NOTHING(cuDevicePrimaryCtxRetain) NOTHING(cuFuncSetAttribute) NOTHING(cuFuncSetCacheConfig)
NOTHING(cuModuleUnload) NOTHING(cuPointerGetAttributes) NOTHING(cublasDestroy_v2) NOTHING(cublasSetStream_v2)
NOTHING(cublasSetWorkspace_v2) NOTHING(cublasSetMathMode) NOTHING(cublasGetMathMode) NOTHING(cublasSetPointerMode_v2)
NOTHING(cublasGetPointerMode_v2) NOTHING(cublasLtMatmulDescCreate) NOTHING(cublasLtMatmulDescDestroy)
NOTHING(cublasLtMatmulDescSetAttribute) NOTHING(cublasLtMatmulPreferenceCreate) NOTHING(cublasLtMatmulPreferenceDestroy)
NOTHING(cublasLtMatmulPreferenceSetAttribute) NOTHING(cublasLtMatrixLayoutCreate) NOTHING(cublasLtMatrixLayoutDestroy)
NOTHING(cublasLtMatrixLayoutSetAttribute) NOTHING(ncclGroupStart) NOTHING(ncclGroupEnd) NOTHING(ncclCommAbort)
NOTHING(ncclCommDestroy) NOTHING(ncclCommFinalize)
