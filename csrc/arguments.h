// Reads a kernel's argument struct from Python.
//
// A struct is a dict with exactly the keys of its FASTEXIT_FIELDS, and an enum is one of its names.
// A pointer is a tensor or an address, or a list when it points to structs. None leaves a member at
// zero. This uses the C API, since pybind11's casters would double the cost of a small call.
#pragma once

#include <pybind11/pybind11.h>

#include <forward_list>
#include <memory>
#include <string>
#include <type_traits>
#include <vector>

namespace fastexit {

namespace py = pybind11;

// The names in "a, b, c". They are never freed, as the interpreter may end first.
inline std::vector<PyObject*> intern_names(const char* names) {
  std::vector<PyObject*> interned;
  for (const py::handle name : py::str(names).attr("split")(", ")) {
    interned.push_back(PyUnicode_InternFromString(name.cast<std::string>().c_str()));
  }
  return interned;
}

// One call's surroundings. It owns the lists and the scratch memory that the arguments point to.
class Host {
 public:
  const bool on_cuda;

  Host(bool on_cuda, py::handle allocate) : on_cuda(on_cuda), allocate_(allocate) {}

  template <class Args>
  Args read_arguments(py::handle values) {
    Args args{};
    read(values.ptr(), args);
    prepare(args, 0);
    return args;
  }

  template <class T>
  void reserve(T*& pointer, int64_t bytes) {
    // Asking Python would take longer than a small CPU kernel does.
    constexpr int64_t kSmall = 65536;
    if (!on_cuda && bytes <= kSmall) {
      pointer = reinterpret_cast<T*>(own<char>(bytes));
      return;
    }
    scratch_.push_back(allocate_(bytes));
    pointer = static_cast<T*>(address_of(scratch_.back().ptr()));
  }

 private:
  template <class Args>
  auto prepare(Args& args, int) -> decltype(args.prepare(*this)) {
    args.prepare(*this);
  }
  template <class Args>
  void prepare(Args&, long) {}

  static void* address_of(PyObject* value) {
    if (PyLong_Check(value)) return PyLong_AsVoidPtr(value);
    static PyObject* const method = PyUnicode_InternFromString("data_ptr");
    const auto address =
        py::reinterpret_steal<py::object>(PyObject_CallMethodNoArgs(value, method));
    if (!address) throw py::error_already_set();
    return PyLong_AsVoidPtr(address.ptr());
  }

  template <class T>
  void read(PyObject* value, T& member) {
    if (value == Py_None) return;
    if constexpr (std::is_class_v<T>) {
      read_struct(value, member);
    } else if constexpr (std::is_class_v<std::remove_pointer_t<T>>) {
      member = read_list<std::remove_const_t<std::remove_pointer_t<T>>>(value);
    } else if constexpr (std::is_pointer_v<T>) {
      member = static_cast<T>(address_of(value));
    } else if constexpr (std::is_enum_v<T>) {
      member = read_enum<T>(value);
    } else if constexpr (std::is_floating_point_v<T>) {
      member = PyFloat_AsDouble(value);
    } else {
      const long long number = PyLong_AsLongLong(value);
      member = static_cast<T>(number);
      if (member != number && !PyErr_Occurred()) refuse("a number that fits its member", value);
    }
    if (PyErr_Occurred()) throw py::error_already_set();
  }

  template <class T>
  void read_struct(PyObject* dict, T& target) {
    target.fields([&](const char* names, auto&... members) {
      static const std::vector<PyObject*> keys = intern_names(names);
      const bool fits = PyDict_Check(dict) && PyDict_GET_SIZE(dict) == sizeof...(members);
      auto key = keys.begin();
      const auto next_value = [&] {
        PyObject* const value = fits ? PyDict_GetItemWithError(dict, *key++) : nullptr;
        if (!value) {
          const py::object found =
              PyDict_Check(dict) ? py::list(py::handle(dict).attr("keys")()) : py::list();
          refuse(std::string("a dict with the keys ") + names, found);
        }
        return value;
      };
      (read(next_value(), members), ...);
    });
  }

  template <class T>
  T* read_list(PyObject* list) {
    if (!PyList_Check(list)) refuse("a list", list);
    T* const items = own<T>(PyList_GET_SIZE(list));
    for (Py_ssize_t k = 0; k < PyList_GET_SIZE(list); ++k) {
      items[k] = {};
      read(PyList_GET_ITEM(list, k), items[k]);
    }
    return items;
  }

  template <class T>
  T* own(size_t count) {
    static_assert(std::is_trivial_v<T>);
    return reinterpret_cast<T*>(owned_.emplace_front(new char[count * sizeof(T)]).get());
  }

  template <class T>
  static T read_enum(PyObject* name) {
    static const std::vector<PyObject*> names = intern_names(names_of(T{}));
    for (size_t k = 0; k < names.size(); ++k) {
      if (PyObject_RichCompareBool(name, names[k], Py_EQ) > 0) return static_cast<T>(k);
    }
    refuse(std::string("one of ") + names_of(T{}), name);
  }

  [[noreturn]] static void refuse(const std::string& expected, py::handle found) {
    throw py::type_error("a kernel expected " + expected + ", got " + std::string(py::repr(found)));
  }

  py::handle allocate_;
  std::vector<py::object> scratch_;
  std::forward_list<std::unique_ptr<char[]>> owned_;
};

}  // namespace fastexit
