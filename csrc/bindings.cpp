// The module fastexit._native. A kernel is called as kernels.name(args, device, context, allocate).
// `args` is as arguments.h describes. On the CPU, `device` is -1 and `context` is the thread count;
// on CUDA, `context` is the stream. `allocate(bytes)` gives a tensor on that device.
#include <pybind11/pybind11.h>

#include <atomic>
#include <optional>
#include <stdexcept>
#include <string>

#include "api/backends.h"
#include "api/decode.h"
#include "api/gate_round.h"
#include "api/halt.h"
#include "api/head.h"
#include "api/loss.h"
#include "api/signals.h"
#include "api/states.h"
#include "arguments.h"
#include "cpu/machine.h"
#include "direct.h"

namespace fastexit {
namespace {

using cpu::Isa;

constexpr const char* kBackendNames[] = {"baseline", "avx2", "avx512", "cuda"};
constexpr int kCudaBackend = 3;

std::atomic<Isa> instruction_set{cpu::best_instruction_set()};
std::atomic<int64_t> launch_counts[std::size(kBackendNames)];

template <class Args>
cpu::Status run_on_cpu(Isa isa, const Args& args, int threads) {
#ifdef FASTEXIT_X86_VARIANTS
#ifndef FASTEXIT_WITHOUT_AVX512
  if (isa == Isa::kAvx512) return cpu::run<Isa::kAvx512>(args, threads);
#endif
  if (isa == Isa::kAvx2) return cpu::run<Isa::kAvx2>(args, threads);
#endif
  return cpu::run<Isa::kBaseline>(args, threads);
}

template <class Args, class = void>
constexpr bool kIsCpuOnly = false;
template <class Args>
constexpr bool kIsCpuOnly<Args, std::enable_if_t<Args::kIsCpuOnly>> = true;

template <class Args>
cuda::Error run_on_cuda([[maybe_unused]] const Args& args, [[maybe_unused]] int device,
                        [[maybe_unused]] void* stream) {
#ifdef FASTEXIT_CUDA_ARCHITECTURES
  if constexpr (kIsCpuOnly<Args>) {
    return "this op has a kernel for the CPU alone";
  } else {
    const cuda::Error error = cuda::set_device(device);
    return error ? error : cuda::run(args, stream);
  }
#else
  return "this build has no CUDA kernels";
#endif
}

// Returns whether a CPU kernel met a value outside its range.
template <class Args>
bool call_kernel(py::handle values, int device, uintptr_t context, py::handle allocate) {
  Host host(device >= 0, allocate);
  const Args args = host.read_arguments<Args>(values);
  if (device < 0) return launch_on_cpu(args, static_cast<int>(context));
  // A launch blocks when the stream's queue is full.
  const py::gil_scoped_release unlocked;
  if (const cuda::Error error = run_on_cuda(args, device, reinterpret_cast<void*>(context))) {
    throw std::runtime_error(std::string("fastexit could not launch a CUDA kernel: ") + error);
  }
  ++launch_counts[kCudaBackend];
  return false;
}

template <class... Args>
void define([[maybe_unused]] py::module_& module, KernelList<Args...>) {
  (module.def(Args::kName, call_kernel<Args>), ...);
}

py::list instruction_sets() {
  py::list names;
  for (int k = 0; k <= static_cast<int>(cpu::best_instruction_set()); ++k) {
    names.append(kBackendNames[k]);
  }
  return names;
}

void set_instruction_set(const py::str& name) {
  instruction_set = static_cast<Isa>(instruction_sets().attr("index")(name).cast<int>());
}

py::dict launches() {
  py::dict counts;
  for (size_t k = 0; k < std::size(kBackendNames); ++k) {
    counts[kBackendNames[k]] = launch_counts[k].load();
  }
  return counts;
}

// Null, which Python sees as None, when the kernels can run on the device.
cuda::Error cuda_problem([[maybe_unused]] int device) {
#ifdef FASTEXIT_CUDA_ARCHITECTURES
  const cuda::Error error = cuda::set_device(device);
  return error ? error : cuda::probe_device();
#else
  return "it was built without CUDA";
#endif
}

void describe_build(py::module_& module) {
  module.attr("version") = FASTEXIT_VERSION;
  module.attr("compiler") = FASTEXIT_COMPILER;
  module.attr("max_rounds") = kMaxRounds;
#ifdef FASTEXIT_CUDA_ARCHITECTURES
  module.attr("cuda_version") = FASTEXIT_CUDA_VERSION;
  module.attr("cuda_architectures") = FASTEXIT_CUDA_ARCHITECTURES;
#else
  module.attr("cuda_version") = py::none();
  module.attr("cuda_architectures") = "";
#endif
#ifdef _OPENMP
  module.attr("openmp") = true;
#else
  module.attr("openmp") = false;
#endif
}

void define_direct(py::module_& module) {
  py::class_<Direct>(module, "Direct", py::module_local())
      .def(py::init<py::tuple, py::tuple, py::object, py::object>())
      .def("linear", &Direct::linear)
      .def("rms_norm", &Direct::rms_norm)
      .def("rotate", &Direct::rotate)
      .def("swiglu", &Direct::swiglu)
      .def("sample", &Direct::sample)
      .def("attend", &Direct::attend);
}

}  // namespace

template <class Args>
static bool launch_on_cpu(const Args& args, int threads) {
  // A short call keeps the GIL, as getting it back from a busy thread would take far longer.
  constexpr int64_t kShortCall = 16384;
  std::optional<py::gil_scoped_release> unlocked;
  if (args.elements() > kShortCall) unlocked.emplace();
  const Isa isa = instruction_set;
  const cpu::Status status = run_on_cpu(isa, args, threads);
  if (status == cpu::Status::kOutOfMemory) throw std::bad_alloc();
  ++launch_counts[static_cast<int>(isa)];
  return status == cpu::Status::kBadValue;
}

}  // namespace fastexit

PYBIND11_MODULE(_native, module) {
  using namespace fastexit;
  describe_build(module);
  define_direct(module);
  module.def("instruction_sets", instruction_sets);
  module.def("instruction_set", [] { return kBackendNames[int(instruction_set.load())]; });
  module.def("set_instruction_set", set_instruction_set);
  module.attr("has_bfloat16_products") = cpu::has_bfloat16_products();
  module.attr("is_amd") = cpu::is_amd();
  module.def("launches", launches);
  module.def("cuda_problem", cuda_problem);
  module.def("prefer_huge_pages", [](uintptr_t data, size_t bytes) {
    cpu::prefer_huge_pages(reinterpret_cast<void*>(data), bytes);
  });

  py::module_ kernels = module.def_submodule("kernels");
  define(kernels, HaltKernels{});
  define(kernels, LossKernels{});
  define(kernels, StateKernels{});
  define(kernels, SignalKernels{});
  define(kernels, HeadKernels{});
  define(kernels, GateRoundKernels{});
  define(kernels, DecodeKernels{});
}
