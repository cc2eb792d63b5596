// The adapters of one matrix: for each slot, one of the adapter's two halves.
#pragma once

#include <cstring>
#include <tuple>
#include <vector>

#include "require.h"
#include "storage.h"

namespace bedplate {

class StoredSlots {
 public:
  // A band's number of strips, its first input and its number of inputs.
  using BandShape = std::tuple<Size, Size, Size>;
  using Values = nb::ndarray<const std::uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

  // Slot 0 stands for the base model, and stays empty. The others start so.
  StoredSlots(Element element, Size slots, Size outputs, Size inputs) : element(element), outputs(outputs), inputs(inputs) {
    constexpr Size kMost = 1 << 24;
    require(slots >= 1 && slots <= 1024 && outputs >= 1 && outputs <= kMost && inputs >= 1 && inputs <= kMost,
            "slots cannot have this shape");
    strips_ = divide_up(outputs, kStrip);
    storage_.resize(slots * slot_bytes());
    bands_.assign(1 + slots, {Band{0, strips_, 0, 0, nullptr}});
    for (const auto& bands : bands_) matrices.push_back({bands});
  }
  StoredSlots(const StoredSlots&) = delete;

  // `values` has the bands one after another. No step may be running.
  void write(Size slot, const std::vector<BandShape>& shapes, Values values, float scale) {
    require(slot >= 1 && slot < Size(matrices.size()), "there is no such slot");
    std::byte* const start = storage_.data() + (slot - 1) * slot_bytes();
    std::vector<Band> bands;
    Size strip = 0, size_bytes = 0;
    for (const auto& [strips, first, count] : shapes) {
      require(strips >= 1 && strips <= strips_ - strip && first >= 0 && count >= 0 && count <= inputs - first,
              "a band exceeds the matrix");
      bands.push_back({strip, strips, first, count, start + size_bytes});
      strip += strips, size_bytes += strips * count * kStrip * element_bytes(element);
    }
    require(strip == strips_ && size_bytes == Size(values.size()), "the bands do not fill the matrix");
    if (size_bytes) std::memcpy(start, values.data(), size_bytes);
    bands_[slot] = std::move(bands);
    matrices[slot] = {bands_[slot], scale};
  }

  const Element element;
  const Size outputs, inputs;
  std::vector<SlotMatrix> matrices;

 private:
  Size slot_bytes() const { return strips_ * inputs * kStrip * element_bytes(element); }

  Size strips_;
  std::vector<std::byte> storage_;
  std::vector<std::vector<Band>> bands_;
};

}  // namespace bedplate
