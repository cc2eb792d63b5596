// Weights, caches and a step's sequences, tied to the Python arrays that hold their bytes.
#pragma once

#include <nanobind/ndarray.h>

#include <memory>
#include <vector>

#include "calls.h"

namespace bedplate {

namespace nb = nanobind;

using Bytes = nb::ndarray<std::uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

Size matrix_bytes(Format format, Size outputs, Size inputs);

struct StoredMatrix {
  StoredMatrix(Format format, Size outputs, Size inputs, Bytes storage);

  Matrix matrix;
  Bytes storage;
};

Size kv_layer_bytes(Element element, Size blocks, Size block_size, Size heads, Size head_size);

struct KvCache {
  KvCache(Element element, Size blocks, Size block_size);
  void add_layer(Size heads, Size head_size, Bytes storage);

  KvLayer shared;  // the fields that all layers have in common
  std::vector<KvLayer> layers;
  std::vector<Bytes> storage;
};

// Where a step's tokens lie in one cache.
struct Sequences {
  Sequences(std::shared_ptr<const KvCache> cache, const std::vector<Size>& query_lens,
            const std::vector<Size>& cached_lens, std::vector<std::vector<std::int32_t>> tables);
  Sequences(const Sequences&) = delete;

  std::shared_ptr<const KvCache> cache;
  std::vector<std::vector<std::int32_t>> tables;
  std::vector<Piece> pieces;  // the costliest first, so that threads finish together
  Size tokens = 0;
};

}  // namespace bedplate
