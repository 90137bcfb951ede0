/* Custom operators for ONNX Runtime, each of which runs one of tunefarm's kernels. */
#include <pthread.h>

#include "ort.h"
#include "tables.h"
#include "device.h"
#include "model.h"

#define WORKSPACE_ALIGNMENT 256
#define UINT8 2
#define INT64 7

/* One node of one session. Once a kernel is ready nothing of it changes, so any number of runs may share it. */
struct node {
    const struct operator *operator;
    pthread_mutex_t readying;
    struct { struct loaded loaded; int ready; } kernels[];
};

static const struct operator *own(const struct ort_operator *op) { return (const struct operator *)op; }
static const char *name_of(const struct ort_operator *op) { return own(op)->name; }
static const char *provider_of(const struct ort_operator *op) { return PROVIDER; }
static size_t inputs_of(const struct ort_operator *op) { return own(op)->arguments - !own(op)->measured_sizes; }
static size_t outputs_of(const struct ort_operator *op) { return 2; }
static int never(const struct ort_operator *op, size_t place) { return 0; }
static int is_sizes(const struct ort_operator *op, size_t place) { return place == (size_t)own(op)->arguments - 1; }

static int input_type(const struct ort_operator *op, size_t place) {
    return is_sizes(op, place) ? INT64 : own(op)->types[place];
}

static int input_memory(const struct ort_operator *op, size_t place) {
    return is_sizes(op, place) ? SIZES_MEMORY : ORT_DEFAULT_MEMORY;
}

static int output_type(const struct ort_operator *op, size_t place) {
    return place ? UINT8 : own(op)->types[own(op)->arguments - 1];
}

/* A kernel would overrun a tensor of any other size than it expects. With a rank, the whole shape must be as given. */
static Status data_of(const struct operator *op, const Value *value, long expected, int rank, const int64_t *sizes,
                      void **data) {
    Shape *shape;
    size_t count = 0, own_rank = 0;
    int64_t own_sizes[MAX_RANK];
    CHECK(GetTensorTypeAndShape(value, &shape));
    Status status = GetTensorShapeElementCount(shape, &count);
    if (!status && rank) status = GetDimensionsCount(shape, &own_rank);
    if (!status && rank) status = GetDimensions(shape, own_sizes, rank);
    ReleaseTensorTypeAndShapeInfo(shape);
    CHECK(status);
    int fits = count == (size_t)expected && own_rank == (size_t)rank;
    for (int axis = 0; fits && axis < rank; axis++) fits = own_sizes[axis] == sizes[axis];
    if (fits) return GetTensorMutableData(value, data);
    return fail(ORT_INVALID_ARGUMENT, "a tensor of %s does not have the shape that the export worked out for it; "
                "check that inputs which share a symbolic size agree in it, or run the original model", op->name);
}

static int packs_once(const struct operator *op) { return op->constant >= 0 && !op->constant_may_vary; }

static Status prepare(struct node *node, int number, const Context *context, const Value *value) {
    const struct kernel *kernel = node->operator->kernels[number];
    struct loaded *loaded = &node->kernels[number].loaded;
    void *constant;
    CHECK(load(loaded, kernel, value, packs_once(node->operator)));
    if (!packs_once(node->operator)) return NULL;
    CHECK(data_of(node->operator, value, kernel->constant_count, 0, NULL, &constant));
    CHECK(pack(loaded, kernel, context, constant, loaded->packed));
    return finish_packing(loaded, context);
}

/* `value` is the constant, if the kernel has one, and otherwise any of its inputs. */
static Status make_ready(struct node *node, int number, const Context *context, const Value *value) {
    int *ready = &node->kernels[number].ready;
    if (__atomic_load_n(ready, __ATOMIC_ACQUIRE)) return NULL;
    pthread_mutex_lock(&node->readying);
    Status status = *ready ? NULL : prepare(node, number, context, value);
    __atomic_store_n(ready, !status, __ATOMIC_RELEASE);
    pthread_mutex_unlock(&node->readying);
    return status;
}

static void destroy(void *data) {
    struct node *node = data;
    if (!node) return;
    for (int i = 0; i < node->operator->kernel_count; i++) unload(&node->kernels[i].loaded);
    pthread_mutex_destroy(&node->readying);
    free(node);
}

/* A weight that the session does not hold as a constant here, as inside an If, is packed by the first run. */
static Status create(const struct ort_operator *op, const void *api, const KernelInfo *info, void **made) {
    struct node *node = calloc(1, sizeof *node + own(op)->kernel_count * sizeof *node->kernels);
    const Value *value;
    int is_constant = 0;
    if (!node) return fail(ORT_FAIL, "there is no memory for a node");
    node->operator = own(op);
    pthread_mutex_init(&node->readying, NULL);
    Status status = NULL;
    if (packs_once(own(op))) status = KernelInfoGetConstantInput_tensor(info, own(op)->constant, &is_constant, &value);
    for (int i = 0; !status && is_constant && i < own(op)->kernel_count; i++) status = make_ready(node, i, NULL, value);
    if (status) destroy(node);
    *made = status ? NULL : node;
    return status;
}

static long rounded_up(long size) { return (size + WORKSPACE_ALIGNMENT - 1) & -WORKSPACE_ALIGNMENT; }

static Status workspace_of(Context *context, long size_bytes, char **workspace) {
    const int64_t length = size_bytes ? size_bytes + WORKSPACE_ALIGNMENT : 0;
    Value *value;
    CHECK(KernelContext_GetOutput(context, 1, &length, 1, &value));
    CHECK(GetTensorMutableData(value, (void **)workspace));
    *workspace = (char *)rounded_up((intptr_t)*workspace);
    return NULL;
}

static Status call_kernel(struct node *node, int number, Context *context, struct work *work, const Value *result) {
    const struct operator *op = node->operator;
    const struct kernel *kernel = op->kernels[number];
    struct loaded *loaded = &node->kernels[number].loaded;
    const long workspace_bytes = kernel->plan(work), last = op->arguments - 1;
    const Value *values[MAX_ARGUMENTS];
    void *arguments[MAX_ARGUMENTS];
    char *workspace;
    if (workspace_bytes < 0)
        return fail(ORT_INVALID_ARGUMENT, "these sizes lie outside %s; export for them", kernel->workload);
    for (int i = 0; i < last; i++) CHECK(KernelContext_GetInput(context, i, &values[i]));
    values[last] = result;
    for (int i = 0; i <= last; i++)
        CHECK(data_of(op, values[i], work->counts[i], op->ranks[i], work->shapes[i], &arguments[i]));
    CHECK(make_ready(node, number, context, values[op->constant < 0 ? 0 : op->constant]));
    const long packed_bytes = op->constant_may_vary ? rounded_up(kernel->packed_bytes) : 0;
    CHECK(workspace_of(context, packed_bytes + workspace_bytes, &workspace));
    if (op->constant_may_vary) CHECK(pack(loaded, kernel, context, arguments[op->constant], workspace));
    if (op->constant >= 0) arguments[op->constant] = op->constant_may_vary ? workspace : loaded->packed;
    return run(loaded, kernel, context, arguments, op->arguments, workspace + packed_bytes, work);
}

static Status compute(void *data, Context *context) {
    struct node *node = data;
    const struct operator *op = node->operator;
    struct work work = {0};
    const int rank = op->ranks[op->arguments - 1];
    int64_t *measured = NULL, *shape = work.shapes[op->arguments - 1];
    Value *result;
    if (op->measured_sizes) {
        const Value *value;
        CHECK(KernelContext_GetInput(context, op->arguments - 1, &value));
        CHECK(data_of(op, value, op->measured_sizes, 0, NULL, (void **)&measured));
        CHECK(check_sizes(measured));
    }
    const int number = op->choose(measured, &work);
    if (number < 0) return fail(ORT_INVALID_ARGUMENT, "%s has no kernel for these sizes; export for them", op->name);
    CHECK(KernelContext_GetOutput(context, 0, shape, rank, &result));
    for (int axis = 0; axis < rank; axis++) {
        char *unused;
        if (!shape[axis]) return workspace_of(context, 0, &unused);
    }
    return call_kernel(node, number, context, &work, result);
}

/* Sessions use the domain for as long as they live, so there is one, which is never released. */
static __attribute__((noinline)) Status add_domain(Options *options) {
    static pthread_mutex_t making = PTHREAD_MUTEX_INITIALIZER;
    static Domain *domain;
    Status status = NULL;
    pthread_mutex_lock(&making);
    if (!domain) {
        Domain *made;
        status = CreateCustomOpDomain(DOMAIN, &made);
        for (struct operator *op = operators; !status && op->name; op++) {
            op->ort = (struct ort_operator){
                .version = ORT_OPERATOR_VERSION, .name = name_of, .provider = provider_of,
                .inputs = inputs_of, .input_type = input_type, .input_memory = input_memory, .input_is_optional = never,
                .outputs = outputs_of, .output_type = output_type, .output_is_optional = never,
                .create = create, .compute = compute, .destroy = destroy};
            status = CustomOpDomain_Add(made, &op->ort);
        }
        if (!status) domain = made;
    }
    pthread_mutex_unlock(&making);
    return status ? status : AddCustomOpDomain(options, domain);
}

ON_ANY_CPU __attribute__((visibility("default")))
Status RegisterCustomOps(Options *options, const struct ort_base *base) {
    const Function *table = base->table_of_version(ORT_API_VERSION);
    ort = table ? table : base->table_of_version(1);
    if (!table) return CreateStatus(ORT_FAIL, "tunefarm: the operators need ONNX Runtime 1.17 or newer");
#define REQUIRE(feature)                                                                             \
    if (!HAS_##feature)                                                                              \
        return CreateStatus(ORT_FAIL, "tunefarm: the kernels need " #feature ", which this processor lacks; " \
                                      "tune and export for this host, or run the original model");
    FEATURES(REQUIRE)
    return add_domain(options);
}
