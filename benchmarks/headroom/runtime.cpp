// Stands in for the CUDA runtime when the built objects are linked again. It hands each launch to
// Python, with the kernel's name and its real parameters.
#include <map>

namespace {

using Handler = int (*)(const char* kernel, const void* config, void** parameters);
Handler handler;

std::map<const void*, const char*>& names() {
  static std::map<const void*, const char*> by_address;
  return by_address;
}

}  // namespace

extern "C" {

void set_launch_handler(Handler chosen) { handler = chosen; }

int cudaLaunchKernelExC(const void* config, const void* kernel, void** parameters) {
  return handler(names().at(kernel), config, parameters);
}

void __cudaRegisterFunction(void**, const void* kernel, char*, const char* name) {
  names()[kernel] = name;
}

const char* cudaGetErrorString(int) { return "the simulation failed"; }
}
