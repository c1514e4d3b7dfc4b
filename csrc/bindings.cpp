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

// False if the tensor is not contiguous.
bool parse_tensor(py::handle field, bool is_double, Args::Value& value) {
  DlTensor tensor;
  if (exchange->view(field.ptr(), &tensor)) throw py::error_already_set();
  const bool floating = tensor.code == DlTensor::kFloat || tensor.code == DlTensor::kBfloat;
  if (tensor.device_type != DlTensor::kCpu || (floating && tensor.bits != (is_double ? 64 : 32)))
    throw py::value_error(std::string(value.name) + " is not on the CPU, or has another dtype");
  int64_t size = 1;
  bool contiguous = true;
  for (int i = tensor.ndim; i--; size *= tensor.shape[i])
    contiguous &= tensor.shape[i] == 1 || tensor.strides[i] == size;
  value.integers[0] = reinterpret_cast<int64_t>(tensor.data) + tensor.byte_offset;
  value.integers[1] = tensor.ndim == 2 ? tensor.shape[0] : 1;
  value.integers[2] = tensor.ndim == 2 ? tensor.shape[1] : size;
  return size == 0 || (contiguous && tensor.data);
}

// Returns the names of any tensors that must be made contiguous first.
py::list parse(const py::dict& fields, bool is_double, Args& args) {
  py::list strided;
  args.values.reserve(fields.size());
  for (auto [name, field] : fields) {
    Args::Value& value = args.values.emplace_back();
    value.name = name.cast<std::string_view>();
    value.present = !field.is_none();
    if (PyTuple_Check(field.ptr())) {
      size_t i = 0;
      for (py::handle item : py::reinterpret_borrow<py::tuple>(field))
        value.integers.at(i++) = item.cast<int64_t>();
    } else if (PyFloat_Check(field.ptr())) {
      value.real = field.cast<double>();
    } else if (PyObject_TypeCheck(field.ptr(), tensor_type)) {
      if (!parse_tensor(field, is_double, value)) strided.append(name);
    } else if (value.present) {
      value.real = value.integers[0] = field.cast<int64_t>();
    }
  }
  return strided;
}

// Faulting a large tensor in by 4 KB pages can cost more than computing it.
void advise_huge_pages([[maybe_unused]] uintptr_t address, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  const uintptr_t page = 1 << 21, begin = (address + page - 1) & -page;
  const uintptr_t end = (address + bytes) & -page;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace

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
  module.def("advise_huge_pages", advise_huge_pages);
  for (const Entry& entry : entries()) {
    module.def(entry.name, [entry](const py::dict& fields, bool is_double, int threads) {
      Args args;
      py::list strided = parse(fields, is_double, args);
      if (strided.empty()) {
        py::gil_scoped_release release;
        num_threads = threads;
        (is_double ? entry.for_double : entry.for_float)(args);
      }
      return strided;
    });
  }
}
