// The Python face of the kernels. `_native.pyi` describes it.

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "program.h"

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
      .value("int4", Format::int4);
  nb::enum_<Activation>(module, "Activation")
      .value("none", Activation::none)
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("relu", Activation::relu);

  module.attr("STRIP") = kStrip;
  module.def("supported_levels", supported_levels);
  module.def("cpus_of_places", cpus_of_places);
  module.def("trim_heap", [] {
#ifdef __GLIBC__
    malloc_trim(0);
#endif
  });
  module.def("matrix_bytes", matrix_bytes);
  module.def("kv_layer_bytes", kv_layer_bytes);

  nb::class_<Executor>(module, "Executor")
      .def(nb::init<const std::string&, int>())
      .def("adopt_calling_thread", &Executor::adopt_calling_thread)
      .def("thread_ids", &Executor::thread_ids)
      .def("start_timing", &Executor::start_timing)
      .def("stop_timing", &Executor::stop_timing)
      .def("pack", pack);

  // Without `noconvert`, an unsuitable array would be copied, and the writes to it lost.
  nb::class_<StoredMatrix>(module, "Matrix")
      .def(nb::init<Format, Size, Size, Bytes>(), "format"_a, "outputs"_a, "inputs"_a,
           "storage"_a.noconvert())
      .def_prop_ro("storage", [](const StoredMatrix& stored) {
        return nb::ndarray<nb::numpy, std::uint8_t, nb::ndim<1>>(stored.storage.data(), {stored.storage.size()});
      });
  nb::class_<KvCache>(module, "KvCache")
      .def(nb::init<Element, Size, Size>())
      .def("add_layer", &KvCache::add_layer, "heads"_a, "head_size"_a, "storage"_a.noconvert());
  nb::class_<Sequences>(module, "Sequences")
      .def(nb::init<std::shared_ptr<const KvCache>, const std::vector<Size>&,
                    const std::vector<Size>&, std::vector<std::vector<std::int32_t>>>());

  nb::class_<Program>(module, "Program")
      .def(nb::init<>())
      .def("embed", &Program::embed, "out"_a, "ids"_a, "table"_a)
      .def("linear", &Program::linear, "out"_a, "x"_a, "matrix"_a, "bias"_a = nb::none(),
           "norm"_a = nb::none(), "activation"_a = Activation::none, "gated"_a = false,
           "residual"_a = nb::none())
      .def("normalize", &Program::normalize, "out"_a, "x"_a, "norm"_a)
      .def("rotary", &Program::rotary, "out"_a, "x"_a, "positions"_a, "table"_a, "head_size"_a)
      .def("attention", &Program::attention, "out"_a, "query"_a, "key"_a, "value"_a, "layer"_a,
           "scale"_a, "window"_a = nb::none())
      .def("activate", &Program::activate, "out"_a, "x"_a, "activation"_a, "gated"_a)
      .def("add", &Program::add, "out"_a, "x"_a, "y"_a)
      .def("select_rows", &Program::select_rows, "out"_a, "x"_a, "rows"_a)
      .def("run", &Program::run, "executor"_a, "buffers"_a.noconvert(), "indices"_a,
           "sequences"_a.none());
}
