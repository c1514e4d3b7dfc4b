// The Python module. It includes no torch header, so one binary serves every torch release.
#include <pybind11/pybind11.h>

#include "args.h"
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

Args parse(const py::dict& fields) {
  Args args;
  args.values.reserve(fields.size());
  for (auto [name, field] : fields) {
    Args::Value value;
    value.name = name.cast<std::string_view>();
    value.present = !field.is_none();
    if (py::isinstance<py::tuple>(field)) {
      size_t i = 0;
      for (py::handle item : field) value.integers.at(i++) = item.cast<int64_t>();
    } else if (py::isinstance<py::float_>(field)) {
      value.real = field.cast<double>();
    } else if (value.present) {
      value.real = value.integers[0] = field.cast<int64_t>();
    }
    args.values.push_back(value);
  }
  return args;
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
  module.def("set_parallel_for", [](uintptr_t address) {
    torch_parallel_for = reinterpret_cast<ParallelFor>(address);
  });
  module.def("advise_huge_pages", advise_huge_pages);
  for (const Entry& entry : entries()) {
    module.def(entry.name, [entry](const py::dict& fields, bool is_double, int threads) {
      const Args args = parse(fields);
      py::gil_scoped_release release;
      num_threads = threads;
      (is_double ? entry.for_double : entry.for_float)(args);
    });
  }
}
