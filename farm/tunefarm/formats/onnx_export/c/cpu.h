/* Runs kernels on ONNX Runtime's CPU provider, and on its threads. */
#define PROVIDER "CPUExecutionProvider"
#define SIZES_MEMORY ORT_DEFAULT_MEMORY

struct loaded {
    void *packed;
};

/* A threaded kernel calls these two of OpenMP's functions. Its threads steal each other's shares, so any number of
 * the session's will do, and they need not run at once. */
static __thread const Context *current_context;
static __thread int thread_number;

struct region {
    void (*body)(void *);
    void *data;
};

static void run_share(void *region, size_t number) {
    thread_number = number;
    ((struct region *)region)->body(((struct region *)region)->data);
}

void GOMP_parallel(void (*body)(void *), void *data, unsigned threads, unsigned flags) {
    struct region region = {body, data};
    Status refused = KernelContext_ParallelFor(current_context, run_share, threads, 0, &region);
    if (refused) ReleaseStatus(refused), run_share(&region, 0);
}

int omp_get_thread_num(void) { return thread_number; }

static Status load(struct loaded *own, const struct kernel *kernel, const Value *beside, int with_packed) {
    if (with_packed && !own->packed && posix_memalign(&own->packed, 64, kernel->packed_bytes))
        return fail(ORT_FAIL, "there is no memory for a packed weight of %ld bytes", kernel->packed_bytes);
    return NULL;
}

static void unload(struct loaded *own) { free(own->packed); }

static Status pack(struct loaded *own, const struct kernel *kernel, const Context *context, void *from, void *to) {
    kernel->pack((void *[]){from, to}, NULL);
    return NULL;
}

static Status finish_packing(struct loaded *own, const Context *context) { return NULL; }

static Status run(struct loaded *own, const struct kernel *kernel, const Context *context, void **arguments, int count,
                  void *workspace, struct work *work) {
    current_context = context;
    kernel->run(arguments, workspace, work->sizes);
    return NULL;
}

#ifdef __x86_64__
#include <cpuid.h>

/* The rest of the library is built with the kernels' instructions, and runs only once they are known to be there. */
#define ON_ANY_CPU __attribute__((target("no-avx")))

/* `states` has the registers that the system must save for the feature, as XCR0 lists them. */
ON_ANY_CPU static int has_feature(unsigned leaf, unsigned bit, unsigned states) {
    unsigned a, b, c, d, last_leaf;
    __cpuid(0, last_leaf, b, c, d);
    __cpuid(1, a, b, c, d);
    if (last_leaf < leaf || !(c & bit_OSXSAVE)) return 0;
    __asm__("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    if ((a & states) != states) return 0;
    __cpuid_count(leaf, 0, a, b, c, d);
    return ((leaf == 1 ? c : b) & bit) != 0;
}

#define HAS_fma has_feature(1, bit_FMA, 0x06)
#define HAS_f16c has_feature(1, bit_F16C, 0x06)
#define HAS_avx2 has_feature(7, bit_AVX2, 0x06)
#define HAS_avx512f has_feature(7, bit_AVX512F, 0xe6)
#define HAS_avx512vl has_feature(7, bit_AVX512VL, 0xe6)
#define HAS_avx512bw has_feature(7, bit_AVX512BW, 0xe6)
#define HAS_avx512dq has_feature(7, bit_AVX512DQ, 0xe6)
#else
#define ON_ANY_CPU
#define HAS_asimd 1 /* Every AArch64 processor that Linux runs on has it. */
#endif
