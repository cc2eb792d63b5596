// The Python face of the kernels. `_native.pyi` describes it.

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "program.h"
#include "require.h"
#include "system.h"

using namespace bedplate;
using namespace nb::literals;

NB_MODULE(_native, module) {
  // An engine that is still open at exit is no leak worth a warning on the user's terminal.
  nb::set_leak_warnings(false);

  nb::enum_<Element>(module, "Element")
      .value("float32", Element::float32)
      .value("bfloat16", Element::bfloat16)
      .value("float16", Element::float16);
  nb::enum_<Format>(module, "Format")
      .value("float32", Format::float32)
      .value("bfloat16", Format::bfloat16)
      .value("float16", Format::float16)
      .value("int16", Format::int16)
      .value("int8", Format::int8)
      .value("int6", Format::int6)
      .value("int5", Format::int5)
      .value("int4", Format::int4)
      .value("grouped4", Format::grouped4)
      .value("coded", Format::coded);
  nb::enum_<Form>(module, "Form")
      .value("bits2", Form::bits2)
      .value("bits3", Form::bits3)
      .value("bits4", Form::bits4)
      .value("table4", Form::table4)
      .value("bits5", Form::bits5)
      .value("bits6", Form::bits6)
      .value("bits8", Form::bits8)
      .value("float8", Form::float8);
  nb::enum_<Activation>(module, "Activation")
      .value("identity", Activation::none)
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("relu", Activation::relu)
      .value("sigmoid", Activation::sigmoid);
  nb::enum_<KvKind>(module, "KvKind")
      .value("strips", KvKind::strips)
      .value("scaled", KvKind::scaled)
      .value("int16", KvKind::int16)
      .value("int8", KvKind::int8)
      .value("latent", KvKind::latent);

  module.attr("STRIP") = kStrip;
  module.attr("EXCHANGE_RANK_BYTES") = Exchange::kRankBytes;
  module.def("levels_of", [](int bits) {
    require(bits >= 4 && bits <= 6, "only 4 to 6 bits have levels");
    std::vector<int> levels;
    for (int code = 0; code < 1 << bits; ++code) levels.push_back(level_of(bits, code));
    return std::tuple(levels, deviation_of(bits));
  });
  module.def("supported_levels", supported_levels);
  module.def("cpus_of_places", cpus_of_places);
  module.def("trim_heap", trim_heap);
  module.def("matrix_bytes", matrix_bytes);
  module.def("bits_of", bits_of);
  module.def("group_of", group_of);
  module.def("kv_layer_bytes", kv_layer_bytes);

  nb::class_<Executor>(module, "Executor")
      .def(nb::init<const std::string&, int>())
      .def("adopt_calling_thread", &Executor::adopt_calling_thread)
      .def("thread_ids", &Executor::thread_ids)
      .def("start_timing", &Executor::start_timing, "most_calls"_a, "deals_items"_a = false)
      .def("stop_timing", &Executor::stop_timing)
      .def("pack", pack)
      .def("pack_codes", pack_codes, "target"_a, "planes"_a, "scales"_a, "factors"_a, "flip"_a);

  nb::class_<StoredCoding>(module, "Coding")
      .def(nb::init<Form, Size, Size, Element, int, std::array<std::uint8_t, 16>, Factors, bool,
                    std::vector<std::int32_t>>())
      .def_prop_ro("strip_bytes", [](const StoredCoding& stored) { return stored.coding.strip_bytes(); });

  // Without `noconvert`, an unsuitable array would be copied, and the writes to it lost.
  nb::class_<StoredMatrix>(module, "Matrix")
      .def(nb::init<Format, Size, Size, Bytes>(), "format"_a, "outputs"_a, "inputs"_a,
           "storage"_a.noconvert())
      .def(nb::init<std::shared_ptr<const StoredCoding>, Size, Bytes>(), "coding"_a, "outputs"_a,
           "storage"_a.noconvert())
      .def_prop_ro("format", [](const StoredMatrix& stored) { return stored.matrix.format; })
      .def_prop_ro("outputs", [](const StoredMatrix& stored) { return stored.matrix.outputs; })
      .def_prop_ro("storage", [](const StoredMatrix& stored) {
        return nb::ndarray<nb::numpy, std::uint8_t, nb::ndim<1>>(stored.storage.data(), {stored.storage.size()});
      });
  nb::class_<StoredStack>(module, "Stack").def(nb::init<std::vector<StoredParts>>());
  nb::class_<StoredSlots>(module, "Slots")
      .def(nb::init<Element, Size, Size, Size>(), "element"_a, "slots"_a, "outputs"_a, "inputs"_a)
      .def_ro("element", &StoredSlots::element)
      .def("write", &StoredSlots::write, "slot"_a, "bands"_a, "values"_a, "scale"_a);
  nb::class_<StoredExchange>(module, "Exchange")
      .def(nb::init<Bytes, Size, Size, double>(), "storage"_a.noconvert(), "rank"_a, "ranks"_a, "timeout_s"_a)
      .def_prop_ro("is_broken", [](const StoredExchange& stored) { return stored.exchange.is_broken(); });
  nb::class_<Routing>(module, "Routing").def(nb::init<Size, bool, bool, float, Size, Size, Size>());
  nb::class_<KvCache>(module, "KvCache")
      .def(nb::init<Size, Size, Size>())
      .def("add_paged", &KvCache::add_paged, "kind"_a, "element"_a, "heads"_a, "head_size"_a,
           "storage"_a.noconvert(), "group"_a = 0)
      .def("add_recurrent", &KvCache::add_recurrent, "element"_a, "heads"_a, "groups"_a, "key_size"_a,
           "value_size"_a, "conv_width"_a, "storage"_a.noconvert())
      .def("note_scales", &KvCache::note_scales)
      .def("add_uncached", &KvCache::add_uncached);
  nb::class_<Sequences>(module, "Sequences")
      .def(nb::init<std::shared_ptr<const KvCache>, const std::vector<Size>&,
                    const std::vector<Size>&, Sequences::Tables, const std::vector<Size>&,
                    std::vector<Sequences::Tables>, std::vector<Size>>(),
           "cache"_a, "query_lens"_a, "cached_lens"_a, "block_tables"_a, "state_slots"_a,
           "group_tables"_a = std::vector<Sequences::Tables>{}, "last_visible"_a = std::vector<Size>{});

  nb::class_<Program>(module, "Program")
      .def(nb::init<>())
      .def("embed", &Program::embed, "out"_a, "ids"_a, "table"_a, "first_id"_a = nb::none())
      .def("linear", &Program::linear, "out"_a, "x"_a, "matrix"_a, "bias"_a = nb::none(),
           "norm"_a = nb::none(), "activation"_a = Activation::none, "gated"_a = false,
           "residual"_a = nb::none())
      .def("stacked_linear", &Program::stacked_linear, "out"_a, "x"_a, "stack"_a)
      .def("slotted_linear", &Program::slotted_linear, "out"_a, nb::kw_only(), "x"_a = nb::none(),
           "addend"_a = nb::none(), "slots"_a, "ids"_a = nb::none(), "matrices"_a, "first_id"_a = 0)
      .def("route", &Program::route, "out"_a, "x"_a, "bias"_a.none(), "rule"_a)
      .def("experts", &Program::experts, "out"_a, "x"_a, "routing"_a, "gate_up"_a, "down"_a,
           "activation"_a = Activation::none, "clamping"_a = nb::none())
      .def("normalize", &Program::normalize, "out"_a, "x"_a, "norm"_a, "groups"_a = 1)
      .def("rotary", &Program::rotary, "out"_a, "x"_a, "positions"_a, "table"_a, "head_size"_a)
      .def("attention", &Program::attention, "out"_a, "query"_a, "key"_a = nb::none(), "value"_a = nb::none(),
           "layer"_a, "scale"_a, "window"_a = nb::none(), "soft_cap"_a = nb::none(), "sinks"_a = nb::none())
      .def("latent_attention", &Program::latent_attention, "out"_a, "query"_a, "rope_query"_a, "latent"_a,
           "rope_key"_a, "layer"_a, "scale"_a)
      .def("encoder_attention", &Program::encoder_attention, "out"_a, "query"_a, "key"_a, "value"_a,
           "heads"_a, "scale"_a, "radius"_a = nb::none(), "bias"_a = nb::none())
      .def("convolve", &Program::convolve, "out"_a, "x"_a, "taps"_a, "activation"_a, "layer"_a)
      .def("recur", &Program::recur, "out"_a, "query"_a, "key"_a, "value"_a, "interval"_a, nb::kw_only(),
           "strength"_a = nb::none(), "rates"_a, "layer"_a)
      .def("activate", &Program::activate, "out"_a, "x"_a, "activation"_a, "gated"_a)
      .def("gate", &Program::gate, "out"_a, "x"_a, "gate"_a, "activation"_a)
      .def("scale", &Program::scale, "out"_a, "x"_a, "factor"_a)
      .def("scale_features", &Program::scale_features, "out"_a, "x"_a, "factors"_a)
      .def("soft_cap", &Program::soft_cap, "out"_a, "x"_a, "bound"_a)
      .def("add", &Program::add, "out"_a, "x"_a, "y"_a)
      .def("select_rows", &Program::select_rows, "out"_a, "x"_a, "rows"_a)
      .def("look_up", &Program::look_up, "out"_a, "ids"_a, "table"_a.noconvert(), "first_id"_a = nb::none())
      .def("gather", &Program::gather, "out"_a, "x"_a, "exchange"_a, "sums"_a)
      .def("run", &Program::run, "executor"_a, "buffers"_a.noconvert(), "indices"_a,
           "sequences"_a.none());
}
