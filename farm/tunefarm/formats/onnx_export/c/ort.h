/* The few parts of ONNX Runtime's C interface that the operators use. Later releases only add to its tables. */
#include <stddef.h>
#include <stdint.h>

#define ORT_API_VERSION 17 /* ONNX Runtime 1.17 first lent its threads to custom operators. */
#define ORT_OPERATOR_VERSION 16
#define ORT_FAIL 1
#define ORT_INVALID_ARGUMENT 2
#define ORT_DEFAULT_MEMORY 0
#define ORT_HOST_INPUT (-2)

typedef struct ort_status *Status; /* NULL is success. */
typedef struct ort_value Value;
typedef struct ort_shape Shape;
typedef struct ort_kernel_info KernelInfo;
typedef struct ort_context Context;
typedef struct ort_domain Domain;
typedef struct ort_options Options;
typedef struct ort_memory Memory;
typedef void (*Function)(void);

struct ort_base {
    const Function *(*table_of_version)(uint32_t);
    const char *(*version)(void);
};

static const Function *ort;

/* Each function is named as in OrtApi, with its place in that table and its parameters. */
#define ORT(place, result, ...) ((result (*)(__VA_ARGS__))ort[place])
#define CreateStatus ORT(0, Status, int, const char *)
#define CreateCustomOpDomain ORT(26, Status, const char *, Domain **)
#define CustomOpDomain_Add ORT(27, Status, Domain *, const struct ort_operator *)
#define AddCustomOpDomain ORT(28, Status, Options *, Domain *)
#define GetTensorMutableData ORT(51, Status, const Value *, void **)
#define GetDimensionsCount ORT(61, Status, const Shape *, size_t *)
#define GetDimensions ORT(62, Status, const Shape *, int64_t *, size_t)
#define GetTensorShapeElementCount ORT(64, Status, const Shape *, size_t *)
#define GetTensorTypeAndShape ORT(65, Status, const Value *, Shape **)
#define MemoryInfoGetId ORT(72, Status, const Memory *, int *)
#define KernelContext_GetInput ORT(90, Status, const Context *, size_t, const Value **)
#define KernelContext_GetOutput ORT(91, Status, Context *, size_t, const int64_t *, size_t, Value **)
#define ReleaseStatus ORT(93, void, Status)
#define ReleaseTensorTypeAndShapeInfo ORT(99, void, Shape *)
#define KernelContext_GetGPUComputeStream ORT(193, Status, const Context *, void **)
#define GetTensorMemoryInfo ORT(194, Status, const Value *, const Memory **)
#define KernelInfoGetConstantInput_tensor ORT(249, Status, const KernelInfo *, size_t, int *, const Value **)
#define KernelContext_ParallelFor ORT(274, Status, const Context *, void (*)(void *, size_t), size_t, size_t, void *)

/* OrtCustomOp, as far as its version 16. */
struct ort_operator {
    uint32_t version;
    Function create_without_status;
    const char *(*name)(const struct ort_operator *);
    const char *(*provider)(const struct ort_operator *);
    int (*input_type)(const struct ort_operator *, size_t);
    size_t (*inputs)(const struct ort_operator *);
    int (*output_type)(const struct ort_operator *, size_t);
    size_t (*outputs)(const struct ort_operator *);
    Function compute_without_status;
    void (*destroy)(void *);
    int (*input_is_optional)(const struct ort_operator *, size_t);
    int (*output_is_optional)(const struct ort_operator *, size_t);
    int (*input_memory)(const struct ort_operator *, size_t);
    Function for_variadic_arguments[4];
    Status (*create)(const struct ort_operator *, const void *, const KernelInfo *, void **);
    Status (*compute)(void *, Context *);
};
