/* A 5 x 5 weighted stencil. `rows`, `columns` and the parameters are macros, from job.toml. */

#define REACH 5
#define STRIDE (columns + REACH - 1)

typedef float vector __attribute__((vector_size(4 * lanes), aligned(4)));

static inline void tile(float *restrict out, const float *restrict in, const float *restrict weights) {
    vector sums[tile_rows][tile_vectors] = {0};
#pragma GCC unroll unroll_down
    for (int down = 0; down < REACH; down++)
#pragma GCC unroll unroll_across
        for (int across = 0; across < REACH; across++)
#pragma GCC unroll 8
            for (int i = 0; i < tile_rows; i++)
#pragma GCC unroll 8
                for (int j = 0; j < tile_vectors; j++)
                    sums[i][j] += weights[down * REACH + across] * *(const vector *)(in + (i + down) * STRIDE + across + j * lanes);
    for (int i = 0; i < tile_rows; i++)
        for (int j = 0; j < tile_vectors; j++) *(vector *)(out + i * columns + j * lanes) = sums[i][j];
}

void stencil(float *out, const float *in, const float *weights) {
    for (int first = 0; first < columns; first += strip)
        for (int row = 0; row < rows; row += tile_rows)
            for (int column = first; column < first + strip; column += tile_vectors * lanes)
                tile(out + row * columns + column, in + row * STRIDE + column, weights);
}
