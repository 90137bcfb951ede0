/* What an export's generated `model.h` fills in, and what every part of the library uses. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#define MAX_ARGUMENTS 8
#define MAX_SIZES 4
#define MAX_STEPS 4
#define MAX_RANK 32
#define CHECK(call) do { Status status_ = (call); if (status_) return status_; } while (0)

/* One call of a kernel. */
struct work {
    long sizes[MAX_SIZES];
    long counts[MAX_ARGUMENTS]; /* The elements of each argument. */
    int64_t shapes[MAX_ARGUMENTS][MAX_RANK]; /* Those of the arguments that the operator has ranks for. */
    int launches;
    struct launch { int step; long blocks; } launch[MAX_STEPS];
};

struct step {
    const char *symbol;
    unsigned threads, shared_bytes;
};

struct kernel {
    const char *workload;
    /* Fills in the rest of the work from its sizes. It returns the workspace's bytes, or -1 outside the range. */
    long (*plan)(struct work *);
    int size_count;
    long constant_count, packed_bytes;
    /* On a CPU: */
    int (*run)(void *const *, void *, const long *);
    int (*pack)(void *const *, void *);
    /* On a GPU. If there is a constant, the last step packs it. */
    const unsigned char *cubin;
    int sm, step_count, pack_blocks;
    const struct step *steps;
    long alignments[MAX_ARGUMENTS];
};

/* Its inputs are the kernel's, and then perhaps the sizes of some of the model's tensors. Its second output is the
 * workspace, which ONNX Runtime thus allocates on the right device and keeps for as long as the stream needs it. */
struct operator {
    struct ort_operator ort;
    const char *name;
    int arguments, types[MAX_ARGUMENTS], measured_sizes;
    int ranks[MAX_ARGUMENTS]; /* An input's is 0 if any shape with the right count will do. */
    int constant;          /* Its place among the arguments, or -1. */
    int constant_may_vary; /* Whether a caller may feed another value for it. */
    int kernel_count;
    const struct kernel *const *kernels;
    /* Fills in the work's sizes and shapes, and returns the kernel's number, or -1 if there is none. */
    int (*choose)(const int64_t *measured, struct work *);
};

__attribute__((format(printf, 2, 3))) static Status fail(int code, const char *format, ...) {
    char message[1024] = "tunefarm: ";
    va_list values;
    va_start(values, format);
    vsnprintf(message + 10, sizeof message - 10, format, values);
    va_end(values);
    return CreateStatus(code, message);
}

static inline Status outside_range(const char *name, int64_t size, const char *exported) {
    return fail(ORT_INVALID_ARGUMENT, "%s is %ld, but the model was exported for %s; "
                "tune and export it again with a --dim that holds this size", name, (long)size, exported);
}

static inline long minimum(long x, long y) { return x < y ? x : y; }
