// The Python module. It includes no torch header, so one binary serves every torch release.
#include <pybind11/pybind11.h>

#include "args.h"
#include "dlpack.h"
#include "parallel.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace py = pybind11;

namespace {

struct Entry {
  const char* name;
  Export::Kernel for_float, for_double;
};

std::vector<Entry>& entries() {
  static std::vector<Entry> all;
  return all;
}

PyTypeObject* tensor_type = nullptr;
const DlExchange* exchange = nullptr;

// Reads one call's arguments. Its floating tensors must all be float32, or all float64.
struct Parser {
  int bits = 0;

  void tensor(py::handle field, Args::Value& value) {
    DlTensor tensor;
    if (exchange->view(field.ptr(), &tensor)) throw py::error_already_set();
    const bool floating = tensor.code == DlTensor::kFloat || tensor.code == DlTensor::kBfloat;
    if (floating && !bits) bits = tensor.bits;
    int64_t size = 1;
    bool contiguous = true;
    for (int i = tensor.ndim; i--; size *= tensor.shape[i])
      contiguous &= tensor.shape[i] == 1 || tensor.strides[i] == size;
    if (tensor.device_type != DlTensor::kCpu || (floating && (tensor.bits != bits || bits < 32)))
      throw py::value_error(std::string(value.name) + " is not on the CPU, or has another dtype");
    if (size && !(contiguous && tensor.data))
      throw py::value_error(std::string(value.name) + " is not contiguous, or has no memory");
    value.integers[0] = reinterpret_cast<int64_t>(tensor.data) + tensor.byte_offset;
    value.integers[1] = tensor.ndim == 2 ? tensor.shape[0] : 1;
    value.integers[2] = tensor.ndim == 2 ? tensor.shape[1] : size;
  }

  void add(std::vector<Args::Value>& values, py::handle name, py::handle field) {
    Args::Value& value = values.emplace_back();
    value.name = name.cast<std::string_view>();
    value.present = !field.is_none();
    if (PyTuple_Check(field.ptr())) {
      size_t i = 0;
      for (py::handle item : py::reinterpret_borrow<py::tuple>(field))
        value.integers.at(i++) = item.cast<int64_t>();
    } else if (PyFloat_Check(field.ptr())) {
      value.real = field.cast<double>();
    } else if (PyObject_TypeCheck(field.ptr(), tensor_type)) {
      tensor(field, value);
    } else if (value.present) {
      value.real = value.integers[0] = field.cast<int64_t>();
    }
  }
};

}  // namespace

void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  const uintptr_t page = 1 << 21, begin = (uintptr_t(data) + page - 1) & -page;
  const uintptr_t end = (uintptr_t(data) + bytes) & -page;
  if (bytes >= 2 * page) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// Runs Python's pending signal handlers, and throws what they raise.
void check_signals() {
  py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals()) throw py::error_already_set();
}

Export::Export(const char* name, Kernel for_float, Kernel for_double) {
  entries().push_back({name, for_float, for_double});
}

PYBIND11_MODULE(MODULE_NAME, module) {
  module.def("connect", [](uintptr_t parallel_for, py::type tensor) {
    torch_parallel_for = reinterpret_cast<ParallelFor>(parallel_for);
    tensor_type = reinterpret_cast<PyTypeObject*>(tensor.ptr());
    exchange = py::capsule(tensor.attr("__dlpack_c_exchange_api__")).get_pointer<DlExchange>();
    if (exchange->major != 1) throw py::import_error("torch has a DLPack version other than 1");
  });
  for (const Entry& entry : entries()) {
    module.def(entry.name, [entry](py::handle inputs, const py::tuple& names,
                                   const py::dict& others, const py::dict& into, int threads) {
      Args args;
      Parser parser;
      args.values.reserve(names.size() + others.size()), args.gradients.reserve(into.size());
      for (py::handle name : names) parser.add(args.values, name, py::getattr(inputs, name));
      for (auto [name, field] : others) parser.add(args.values, name, field);
      for (auto [name, field] : into) parser.add(args.gradients, name, field);
      py::gil_scoped_release release;
      num_threads = threads;
      (parser.bits == 64 ? entry.for_double : entry.for_float)(args);
    });
  }
}
