/* Runs cubins on the stream of ONNX Runtime's CUDA provider, through the driver, which is found at run time. */
#include <dlfcn.h>

#define PROVIDER "CUDAExecutionProvider"
#define SIZES_MEMORY ORT_HOST_INPUT
#define ON_ANY_CPU
#define DRIVER_VERSION 12000
#define NO_BINARY_FOR_GPU 209
#define MAX_DYNAMIC_SHARED_BYTES 8
#define SHARED_WITHOUT_ASKING (48 << 10)

#define DRIVER_FUNCTIONS(F)                                                                                   \
    F(cuGetErrorName, int, const char **) F(cuInit, unsigned) F(cuDeviceGet, int *, int)                      \
    F(cuDevicePrimaryCtxRetain, void **, int) F(cuDevicePrimaryCtxRelease, int)                               \
    F(cuCtxPushCurrent, void *) F(cuCtxPopCurrent, void **)                                                   \
    F(cuModuleLoadData, void **, const void *) F(cuModuleUnload, void *)                                      \
    F(cuModuleGetFunction, void **, void *, const char *) F(cuFuncSetAttribute, void *, int, int)             \
    F(cuMemAlloc, void **, size_t) F(cuMemFree, void *) F(cuStreamSynchronize, void *)                        \
    F(cuLaunchKernel, void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,   \
      void *, void **, void **)
#define DECLARE(name, ...) static int (*name)(__VA_ARGS__);
DRIVER_FUNCTIONS(DECLARE)

struct loaded {
    void *packed, *context, *module, **functions;
    int device;
};

static int driver_found;
static pthread_once_t driver_sought = PTHREAD_ONCE_INIT;

static void find_driver(void) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    int (*find)(const char *, void *, int, uint64_t, void *) = library ? dlsym(library, "cuGetProcAddress_v2") : NULL;
#define FIND(name, ...) && !find(#name, &name, DRIVER_VERSION, 0, NULL)
    driver_found = find DRIVER_FUNCTIONS(FIND) && !cuInit(0);
}

static Status checked(int error, const struct kernel *kernel) {
    const char *name = "an unknown error";
    if (!error) return NULL;
    if (error == NO_BINARY_FOR_GPU)
        return fail(ORT_FAIL, "the kernels are for sm_%d, which this GPU does not run; export for it", kernel->sm);
    cuGetErrorName(error, &name);
    return fail(ORT_FAIL, "the CUDA driver gave %s for %s", name, kernel->workload);
}

static int leave_context(int error) {
    void *left;
    cuCtxPopCurrent(&left);
    return error;
}

static int load_module(struct loaded *own, const struct kernel *kernel) {
    int error = own->module ? 0 : cuModuleLoadData(&own->module, kernel->cubin);
    for (int i = 0; !error && i < kernel->step_count; i++) {
        const struct step *step = &kernel->steps[i];
        error = cuModuleGetFunction(&own->functions[i], own->module, step->symbol);
        if (!error && step->shared_bytes > SHARED_WITHOUT_ASKING)
            error = cuFuncSetAttribute(own->functions[i], MAX_DYNAMIC_SHARED_BYTES, step->shared_bytes);
    }
    return error;
}

/* It loads on the GPU that holds the tensor, into the context that the CUDA runtime uses there. */
static Status load(struct loaded *own, const struct kernel *kernel, const Value *beside, int with_packed) {
    const Memory *memory;
    int ordinal, error = 0;
    pthread_once(&driver_sought, find_driver);
    if (!driver_found) return fail(ORT_FAIL, "the kernels need a GPU, and NVIDIA's driver in version 525 or newer");
    if (!own->functions && !(own->functions = calloc(kernel->step_count, sizeof(void *))))
        return fail(ORT_FAIL, "there is no memory for a kernel");
    CHECK(GetTensorMemoryInfo(beside, &memory));
    CHECK(MemoryInfoGetId(memory, &ordinal));
    if (!own->context && !(error = cuDeviceGet(&own->device, ordinal)))
        error = cuDevicePrimaryCtxRetain(&own->context, own->device);
    if (error || (error = cuCtxPushCurrent(own->context))) return checked(error, kernel);
    error = load_module(own, kernel);
    if (!error && with_packed && !own->packed) error = cuMemAlloc(&own->packed, kernel->packed_bytes);
    return checked(leave_context(error), kernel);
}

static void unload(struct loaded *own) {
    if (own->context && !cuCtxPushCurrent(own->context)) {
        if (own->packed) cuMemFree(own->packed);
        if (own->module) cuModuleUnload(own->module);
        leave_context(0);
        cuDevicePrimaryCtxRelease(own->device);
    }
    free(own->functions);
}

/* While a session starts there is no context of ONNX Runtime's, and so the legacy stream is used. */
static Status stream_of(const Context *context, void **stream) {
    *stream = NULL;
    return context ? KernelContext_GetGPUComputeStream(context, stream) : NULL;
}

static Status launch(struct loaded *own, const struct kernel *kernel, const Context *context, int number, long blocks,
                     void **parameters) {
    const struct step *step = &kernel->steps[number];
    void *stream;
    CHECK(stream_of(context, &stream));
    CHECK(checked(cuCtxPushCurrent(own->context), kernel));
    const int error = cuLaunchKernel(own->functions[number], blocks, 1, 1, step->threads, 1, 1, step->shared_bytes,
                                     stream, parameters, NULL);
    return checked(leave_context(error), kernel);
}

static Status pack(struct loaded *own, const struct kernel *kernel, const Context *context, void *from, void *to) {
    return launch(own, kernel, context, kernel->step_count - 1, kernel->pack_blocks, (void *[]){&from, &to});
}

/* Runs on other streams may read the packed copy from now on. */
static Status finish_packing(struct loaded *own, const Context *context) {
    void *stream;
    CHECK(stream_of(context, &stream));
    const int error = cuCtxPushCurrent(own->context) || leave_context(cuStreamSynchronize(stream));
    return error ? fail(ORT_FAIL, "the GPU failed while it packed a weight") : NULL;
}

static Status run(struct loaded *own, const struct kernel *kernel, const Context *context, void **arguments, int count,
                  void *workspace, struct work *work) {
    void *parameters[MAX_ARGUMENTS + MAX_SIZES + 1], **next = parameters;
    for (int i = 0; i < count; i++) {
        if ((uintptr_t)arguments[i] % kernel->alignments[i])
            return fail(ORT_INVALID_ARGUMENT, "%s needs its tensors aligned to 16 bytes", kernel->workload);
        *next++ = &arguments[i];
    }
    for (int i = 0; i < kernel->size_count; i++) *next++ = &work->sizes[i];
    *next = &workspace;
    for (int i = 0; i < work->launches; i++) {
        if (work->launch[i].blocks)
            CHECK(launch(own, kernel, context, work->launch[i].step, work->launch[i].blocks, parameters));
    }
    return NULL;
}
