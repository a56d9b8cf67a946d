// Types and loops that all kernels share. NVRTC has no standard headers, so nothing is included.
// Every kernel parameter is a pointer or an i64, and all offsets are i64.
#pragma once

typedef long long i64;
typedef unsigned long long u64;

// The dtypes by their NumPy names. A module is compiled with VALUE set to one of them.
typedef signed char int8;
typedef short int16;
typedef int int32;
typedef i64 int64;
typedef unsigned char uint8;
typedef unsigned short uint16;
typedef unsigned int uint32;
typedef u64 uint64;
typedef float float32;
typedef double float64;
struct float16 { uint16 bits; };
struct bfloat16 { uint16 bits; };
struct alignas(16) uint128 { u64 low, high; };

#define KERNEL extern "C" __global__ void
#define INLINE __device__ __forceinline__

constexpr int WARP = 32;
constexpr unsigned WHOLE_WARP = 0xffffffffu;

#ifdef __CUDACC__
INLINE float half_to_float(uint16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
INLINE uint16 float_to_half(float value) {
  uint16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
#endif

// Stored elements as the type that they are computed in, and back.
template <class T> INLINE T decode(T stored) { return stored; }
INLINE float decode(float16 stored) { return half_to_float(stored.bits); }
INLINE float decode(bfloat16 stored) { return __uint_as_float(uint32(stored.bits) << 16); }

template <class T, class From> INLINE void encode(T& stored, From value) { stored = T(value); }
template <class From> INLINE void encode(float16& stored, From value) {
  stored.bits = float_to_half(float(value));
}
template <class From> INLINE void encode(bfloat16& stored, From value) {
  float real = float(value);
  uint32 bits = __float_as_uint(real);
  stored.bits = real != real ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

INLINE float infinity() { return __uint_as_float(0x7f800000); }
INLINE float not_a_number() { return __uint_as_float(0x7fc00000); }
INLINE i64 lesser(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 pieces(i64 total, i64 size) { return (total + size - 1) / size; }

// A thread takes every item that is a whole grid further on.
#define FOR_EACH(item, count)                                               \
  for (i64 item = i64(blockIdx.x) * blockDim.x + threadIdx.x; item < count; \
       item += i64(gridDim.x) * blockDim.x)

// The same by whole warps, whose lanes must all get here.
#define FOR_EACH_WARP(item, count)                                                   \
  for (i64 item = (i64(blockIdx.x) * blockDim.x + threadIdx.x) / WARP; item < count; \
       item += i64(gridDim.x) * blockDim.x / WARP)

// Another lane's value, of any type. All lanes of the warp must call this together.
template <class T> INLINE T shuffled(T value, int lane) {
  uint32 words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &value, sizeof value);
#pragma unroll
  for (uint32& word : words) word = __shfl_sync(WHOLE_WARP, word, lane);
  memcpy(&value, words, sizeof value);
  return value;
}
template <class T> INLINE T exchanged(T value, int distance) {
  return shuffled(value, threadIdx.x % WARP ^ distance);
}

// The position that an index means, or `size` for none. A bad index also sets any `fault`.
INLINE i64 resolve(i64 index, i64 size, bool padded, i64* fault) {
  i64 position = index < 0 ? index + size : index;
  if (u64(position) < u64(size)) return position;
  if (fault && !(padded && index == size)) *fault = 1;
  return size;
}

INLINE i64 row_at(const i64* order, i64 place) { return order ? order[place] : place; }

// The first place from `start` to `end` whose key is at least this one, in sorted keys.
INLINE i64 lower_bound(const i64* keys, i64 start, i64 end, i64 key) {
  while (start < end) {
    const i64 middle = start + (end - start) / 2;
    if (keys[middle] < key) start = middle + 1;
    else end = middle;
  }
  return start;
}
