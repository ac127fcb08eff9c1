// How a warp brings a slab from global memory to its MMAs: it is loaded early, and made an operand when it is needed.
// Values from key `written` on become zeros.
#pragma once

#include "turbo/backends/cuda/attention/codes.cuh"
#include "turbo/backends/cuda/attention/fragments.cuh"

namespace turbo::cuda::attention {

template <int kBits>
struct SlabReader {
  // Keys and values each use what they need of it, and the rest takes no registers.
  struct Loaded {
    Codes<kBits> codes[Slab::kParts];
    uint32_t pieces[4];
    uint32_t scales[Slab::kParts];
  };

  static __device__ const QuantizedSlab<kBits>& stored(const Chunk* slab) {
    return *reinterpret_cast<const QuantizedSlab<kBits>*>(slab);
  }

  static __device__ Loaded load_keys(const Chunk* slab) {
    Loaded loaded = {};
#pragma unroll
    for (int part = 0; part < Slab::kParts; ++part) {
      loaded.codes[part] = __ldcs(stored(slab).codes + key_place(part));
      if (part % kPartsOfAKey == 0) loaded.scales[part] = __ldcs(stored(slab).scales + key_at(key_place(part)));
    }
    return loaded;
  }

  static __device__ Slab keys(const Loaded& loaded) {
    Slab keys;
#pragma unroll
    for (int part = 0; part < Slab::kParts; ++part) {
      keys.part[part] = expand_chunk<kBits>(loaded.codes[part], loaded.scales[part - part % kPartsOfAKey]);
    }
    return keys;
  }

#if TURBO_CUDA_ARCH == 70
  static constexpr int kPartsOfAKey = Slab::kParts;

  static __device__ Loaded load_values(const Chunk* slab, int) {
    Loaded loaded = {};
#pragma unroll
    for (int part = 0; part < Slab::kParts; ++part) {
      loaded.codes[part] = __ldcs(stored(slab).codes + value_place(part));
      loaded.scales[part] = __ldcs(stored(slab).scales + value_key(part));
    }
    return loaded;
  }

  static __device__ Slab values(const Loaded& loaded, int written) {
    Slab values;
#pragma unroll
    for (int part = 0; part < Slab::kParts; ++part) {
      values.part[part] = expand_chunk<kBits>(loaded.codes[part], value_key(part) < written ? loaded.scales[part] : 0);
    }
    return values;
  }
#else
  static constexpr int kPartsOfAKey = 1;

  // As in load_global_values, a lane takes a piece of four dimensions from two pairs of keys.
  static __device__ int value_key(int i) { return lane_id() % 4 * 2 + i / 2 * 8 + i % 2; }
  static __device__ int piece() { return lane_id() / 4; }

  static __device__ Loaded load_values(const Chunk* slab, int) {
    const Codes<kBits>* chunk = stored(slab).codes + place_in_slab(value_key(0), piece() / 2);
    Loaded loaded = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto* words = reinterpret_cast<const uint32_t*>(chunk + (i / 2 * 8 + i % 2) * kRowChunks);
      loaded.pieces[i] = __ldcs(words + (kBits == 8 ? piece() % 2 : 0));
      if (i % 2) continue;
      loaded.scales[i / 2] = __ldcs(reinterpret_cast<const uint32_t*>(stored(slab).scales + value_key(i)));
    }
    return loaded;
  }

  static __device__ Slab values(const Loaded& loaded, int written) {
    const auto of_key = [&](int i) {
      const uint32_t scale = value_key(i) < written ? loaded.scales[i / 2] >> i % 2 * 16 : 0;
      return expand<kBits>(loaded.pieces[i] >> (kBits == 8 ? 0 : piece() % 2 * 8), scale);
    };
    const uint2 a = of_key(0), b = of_key(1), c = of_key(2), d = of_key(3);
    return arrange_values({{{a.x, a.y, b.x, b.y}, {c.x, c.y, d.x, d.y}}});
  }
#endif
};

template <>
struct SlabReader<16> {
  using Loaded = Slab;

  static __device__ Slab load_keys(const Chunk* slab) { return load_global_keys(slab); }
  static __device__ const Slab& keys(const Slab& loaded) { return loaded; }
  static __device__ Slab load_values(const Chunk* slab, int written) { return load_global_values(slab, written); }
  static __device__ Slab values(const Slab& loaded, int) { return arrange_values(loaded); }
};

}  // namespace turbo::cuda::attention
