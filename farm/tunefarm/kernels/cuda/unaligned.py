"""Wide loads from lines that start anywhere, as those of 197 elements do: two aligned loads, and a shift."""

from collections.abc import Sequence

from tunefarm.core.index import Index, largest
from tunefarm.kernels.accessor import Accessor, Place

_MIN_ALIGNED_BYTES = 8
"""Aligned accesses this wide beat wider ones that need a shift."""

_SOURCE = """\
/* N elements that start `skipped` bytes into these aligned words. Only the first `count` are wanted. */
template <typename T, int N> struct Unaligned {
    Vector<unsigned, sizeof(T) * N / 4> low, high;
    int skipped, count;
};

/* It touches nothing outside the tensor's `size` elements, and nothing here waits for a wide load. */
template <int N, typename T>
__device__ __forceinline__ Unaligned<T, N> fetch_unaligned(const T *tensor, Index size, Index offset, int count) {
    Unaligned<T, N> held;
    held.skipped = (unsigned long long)(tensor + offset) % sizeof held.low, held.count = count;
    const Index first = offset - held.skipped / (int)sizeof(T);
    if (first >= 0 && first + 2 * N <= size) {
        held.low = *(const decltype(held.low) *)(tensor + first);
        held.high = *(const decltype(held.low) *)(tensor + first + N);
    } else {
        T items[N];
        #pragma unroll
        for (int v = 0; v < N; v++) items[v] = offset + v < size ? tensor[offset + v] : 0;
        memcpy(&held.low, items, sizeof items);
        held.high = {}, held.skipped = 0;
    }
    return held;
}

/* The wanted elements, and zeros after them. */
template <typename Result, typename T, int N> __device__ __forceinline__ Result shifted(const Unaligned<T, N> &held) {
    constexpr int WORDS = sizeof(T) * N / 4;
    unsigned word[2 * WORDS];
    #pragma unroll
    for (int i = 0; i < WORDS; i++) word[i] = held.low.item[i], word[WORDS + i] = held.high.item[i];
    #pragma unroll
    for (int by = WORDS / 2; by > 0; by /= 2) {
        #pragma unroll
        for (int i = 0; i < WORDS + by; i++) {
            const unsigned near = word[i], far = word[i + by];
            word[i] = held.skipped & 4 * by ? far : near;
        }
    }
    #pragma unroll
    for (int i = 0; i < WORDS; i++) {
        if (sizeof(T) == 2) word[i] = __funnelshift_r(word[i], word[i + 1], 8 * held.skipped);
        const int wanted_bytes = held.count * (int)sizeof(T) - 4 * i;
        word[i] &= wanted_bytes >= 4 ? ~0u : wanted_bytes == 2 ? 0xffffu : 0u;
    }
    Result result;
    memcpy(&result, word, sizeof result);
    return result;
}
"""
UNALIGNED = _SOURCE.split("\n")


def worth_shifting(tensors: Sequence[Accessor], axis: str, width: int) -> bool:
    """Whether all lie in unbroken lines along the axis, of `width` or more, and the first allows no wide access."""
    first = tensors[0]
    narrow = first.widest_access(axis, _MIN_ALIGNED_BYTES) * first.item_bytes < _MIN_ALIGNED_BYTES
    unbroken = all(one.strides[axis].step == 1 and one.strides[axis].linear and one.valid.always for one in tensors)
    return narrow and unbroken and largest(first.extents[axis]) >= width


def fetch_unaligned(tensor: Accessor, width: int, place: Place, count: Index) -> str:
    size = tensor.offset({axis: extent - 1 for axis, extent in tensor.extents.items()}) + 1
    return f"fetch_unaligned<{width}>({tensor.name}, {size}, {tensor.offset(place)}, {count})"
