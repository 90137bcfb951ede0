/* A stand-in for cuBLAS: its one product, as its manual defines it. Matrices are column-major. */
int cublasCreate_v2(void **handle) { return *handle = (void *)1, 0; }
int cublasSetStream_v2(void *handle, void *stream) { return 0; }
int cublasSetWorkspace_v2(void *handle, void *workspace, unsigned long size) { return 0; }
int cublasSetMathMode(void *handle, int mode) { return 0; }
int cublasGetVersion_v2(void *handle, int *version) { return *version = 0, 0; }

static float at(const void *matrix, int type, long i) { return type ? ((_Float16 *)matrix)[i] : ((float *)matrix)[i]; }

int cublasGemmStridedBatchedEx(void *handle, int turn_a, int turn_b, int m, int n, int k, const float *alpha,
                               const void *a, int a_type, int lda, long long a_stride,
                               const void *b, int b_type, int ldb, long long b_stride, const float *beta,
                               void *c, int c_type, int ldc, long long c_stride, int batch, int compute, int algorithm) {
    if (lda < (turn_a ? k : m) || ldb < (turn_b ? n : k) || ldc < m || *beta != 0 || compute != 68) return 7;
    for (long p = 0; p < batch; p++)
        for (long i = 0; i < m; i++)
            for (long j = 0; j < n; j++) {
                float sum = 0;
                for (long d = 0; d < k; d++)
                    sum += at(a, a_type, p * a_stride + (turn_a ? d + i * lda : i + d * lda)) *
                           at(b, b_type, p * b_stride + (turn_b ? j + d * ldb : d + j * ldb));
                long place = p * c_stride + i + j * ldc;
                if (c_type) ((_Float16 *)c)[place] = *alpha * sum;
                else ((float *)c)[place] = *alpha * sum;
            }
    return 0;
}
