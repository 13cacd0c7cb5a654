// The kernels of a decoding pass, called with tensors instead of structs.
//
// A pass makes some twenty small calls a layer. Checked and allocated in Python, they take a third
// as long as the read of an int8 layer. Each call here returns None unless its tensors are plain
// and fit together. The caller then takes the usual route, which also explains any mistake.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <initializer_list>
#include <vector>

#include "api/backends.h"
#include "api/decode.h"
#include "arguments.h"

namespace fastexit {

// Defined in bindings.cpp. Returns whether the kernel met a value outside its range.
template <class Args>
static bool launch_on_cpu(const Args& args, int threads);

class Direct {
 public:
  // `dtypes` are those of Dtype, then int8, int32 and int64. `empty` takes a shape, strides and a
  // dtype.
  Direct(py::tuple types, py::tuple dtypes, py::object empty, py::object threads)
      : types_(types), dtypes_(dtypes), empty_(empty), threads_(threads) {}

  py::object linear(py::handle input, py::handle weight, py::handle bias, py::handle scales,
                    double most_rows) const {
    const View x = view(input, kCopied), w = view(weight), b = view(bias), s = view(scales);
    if (!x.is_narrow() || w.shape.size() != 2) return py::none();
    const int64_t features = w.shape[0], width = w.shape[1];
    const bool fits =
        x.shape.back() == width && x.rows() <= most_rows &&
        (bias.is_none() || b.is(x.kind, {features})) &&
        (scales.is_none() ? w.kind == x.kind : w.kind == kInt8 && s.is(kFloat32, {features, 1}));
    if (!fits) return py::none();
    Shape shape = x.shape;
    shape.back() = features;
    const View y = allocate(shape, x.kind);
    return finish(y, DecodeLinear{x.data, w.data, static_cast<float*>(s.data), b.data, y.data,
                                  Dtype(x.kind), x.rows(), width, features});
  }

  py::object rms_norm(py::handle input, py::handle weight, double eps) const {
    const View x = view(input, kCopied), w = view(weight);
    if (!x.is_narrow() || !w.is(x.kind, {x.shape.back()})) return py::none();
    return apply(RowFunction::kRmsNorm, x, w.data, nullptr, 0, eps);
  }

  py::object rotate(py::handle heads, py::handle cos, py::handle sin) const {
    const View x = view(heads, kCopied), c = view(cos, kCopied), s = view(sin, kCopied);
    const bool fits = x.is_narrow() && x.shape.size() == 3 && x.shape[2] % 2 == 0 &&
                      c.is(x.kind, {x.shape[0], 1, x.shape[2]}) && s.is_like(c);
    return fits ? apply(RowFunction::kRotate, x, c.data, s.data, x.shape[1], 0) : py::none();
  }

  py::object swiglu(py::handle gate, py::handle up) const {
    const View x = view(gate, kCopied), u = view(up, kCopied);
    if (!x.is_narrow() || !u.is_like(x)) return py::none();
    return apply(RowFunction::kSwiglu, x, u.data, nullptr, 0, 0);
  }

  py::object sample(py::handle logits, py::handle keys, float temperature) const {
    const View x = view(logits, kCopied), k = view(keys, kCopied);
    if (!x.is_narrow() || !k.is(kInt64, {x.rows(), 2})) return py::none();
    const View y = allocate({x.rows()}, kInt64);
    return finish(y, DecodeSample{x.data, k.indices(), y.indices(), Dtype(x.kind), x.rows(),
                                  x.shape.back(), temperature});
  }

  py::object attend(py::handle query, py::handle key, py::handle value, py::handle keys,
                    py::handle values, py::handle slots, py::handle table, py::handle lines,
                    py::handle positions, double scale, int64_t window) const {
    const View q = view(query, kCopied), k = view(key, kCopied), v = view(value, kCopied);
    const View ks = view(keys), vs = view(values), t = view(table, kStrided);
    const View s = view(slots), l = view(lines), p = view(positions);
    if (!q.is_narrow() || q.shape.size() != 3 || vs.shape.size() != 3) return py::none();
    const int64_t rows = q.shape[0], heads = q.shape[1], dim = q.shape[2];
    const int64_t slot_count = vs.shape[0], kv_heads = vs.shape[1], value_dim = vs.shape[2];
    const bool fits = vs.kind == q.kind && ks.is(q.kind, {slot_count, kv_heads, dim}) &&
                      k.is(q.kind, {rows, kv_heads, dim}) &&
                      v.is(q.kind, {rows, kv_heads, value_dim}) && heads % kv_heads == 0 &&
                      s.is(kInt64, {rows}) && l.is_like(s) && p.is_like(s) && t.kind == kInt32 &&
                      t.shape.size() == 2 && window >= 0;
    if (!fits) return py::none();
    const Shape strides = numbers(table.attr(stride_)());
    if (strides[1] != 1) return py::none();
    const View y = allocate({rows, heads, value_dim}, q.kind);
    return finish(y, CachedAttention{q.data,
                                     k.data,
                                     v.data,
                                     ks.data,
                                     vs.data,
                                     s.indices(),
                                     static_cast<int32_t*>(t.data),
                                     l.indices(),
                                     p.indices(),
                                     y.data,
                                     Dtype(q.kind),
                                     rows,
                                     kv_heads,
                                     heads / kv_heads,
                                     dim,
                                     value_dim,
                                     slot_count,
                                     t.shape[0],
                                     t.shape[1],
                                     strides[0],
                                     scale,
                                     window});
  }

 private:
  using Shape = std::vector<int64_t>;
  enum Kind : int { kUnfit = -1, kFloat32 = int(Dtype::kFloat32), kInt8 = 4, kInt32, kInt64 };
  // What becomes of a tensor that is not contiguous.
  enum Layout { kRefused, kCopied, kStrided };

  // Of a tensor that has an axis and is not empty. That of anything else has no data and no shape.
  struct View {
    py::object tensor;
    void* data = nullptr;
    int kind = kUnfit;
    Shape shape;

    // Float64 keeps to one route, so that its tokens are exact.
    bool is_narrow() const { return 0 <= kind && kind <= kFloat32; }
    bool is(int wanted, std::initializer_list<int64_t> sizes) const {
      return kind == wanted && std::equal(shape.begin(), shape.end(), sizes.begin(), sizes.end());
    }
    bool is_like(const View& other) const { return kind == other.kind && shape == other.shape; }
    int64_t* indices() const { return static_cast<int64_t*>(data); }
    int64_t rows() const {
      int64_t count = 1;
      for (size_t axis = 0; axis + 1 < shape.size(); ++axis) count *= shape[axis];
      return count;
    }
  };

  static int place_in(const py::tuple& options, py::handle item) {
    for (Py_ssize_t k = 0; k < PyTuple_GET_SIZE(options.ptr()); ++k) {
      if (PyTuple_GET_ITEM(options.ptr(), k) == item.ptr()) return k;
    }
    return kUnfit;
  }

  static Shape numbers(const py::tuple& sizes) {
    Shape shape(sizes.size());
    for (size_t k = 0; k < shape.size(); ++k)
      shape[k] = PyLong_AsLongLong(PyTuple_GET_ITEM(sizes.ptr(), k));
    return shape;
  }

  static py::object call(py::handle tensor, const py::object& method) {
    PyObject* const result = PyObject_CallMethodNoArgs(tensor.ptr(), method.ptr());
    if (!result) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  }

  View view(py::handle tensor, Layout layout = kRefused) const {
    if (place_in(types_, py::type::handle_of(tensor)) == kUnfit) return {};
    try {
      View found{py::reinterpret_borrow<py::object>(tensor)};
      if (!true_.is(py::object(tensor.attr(is_cpu_))) || call(tensor, is_neg_).is(true_)) return {};
      if (layout != kStrided && !call(tensor, is_contiguous_).is(true_)) {
        if (layout == kRefused) return {};
        found.tensor = tensor.attr("contiguous")();
      }
      found.data = PyLong_AsVoidPtr(call(found.tensor, data_ptr_).ptr());
      found.kind = place_in(dtypes_, tensor.attr(dtype_));
      found.shape = numbers(tensor.attr(shape_));
      const Shape& shape = found.shape;
      if (!found.data || shape.empty() || std::count(shape.begin(), shape.end(), 0)) return {};
      return found;
    } catch (py::error_already_set& error) {  // A sparse or batched tensor has no address.
      if (!error.matches(PyExc_RuntimeError)) throw;
      return {};
    }
  }

  View allocate(const Shape& shape, int kind) const {
    py::tuple sizes(shape.size()), strides(shape.size());
    for (int64_t axis = shape.size(), stride = 1; axis--; stride *= shape[axis]) {
      sizes[axis] = shape[axis];
      strides[axis] = stride;
    }
    const py::object tensor = empty_(sizes, strides, dtypes_[kind]);
    return {tensor, PyLong_AsVoidPtr(call(tensor, data_ptr_).ptr())};
  }

  template <class Args>
  py::object finish(const View& output, const Args& args) const {
    return launch_on_cpu(args, threads_().cast<int>()) ? py::none() : output.tensor;
  }

  py::object apply(RowFunction function, const View& x, const void* first, const void* second,
                   int64_t heads, double eps) const {
    const View y = allocate(x.shape, x.kind);
    return finish(y, DecodeRows{function, x.data, first, second, y.data, Dtype(x.kind), x.rows(),
                                x.shape.back(), heads, eps});
  }

  static py::object name(const char* text) {
    return py::reinterpret_steal<py::object>(PyUnicode_InternFromString(text));
  }

  const py::tuple types_, dtypes_;
  const py::object empty_, threads_, true_ = py::bool_(true);
  const py::object is_cpu_ = name("is_cpu"), is_neg_ = name("is_neg"), dtype_ = name("dtype");
  const py::object is_contiguous_ = name("is_contiguous"), data_ptr_ = name("data_ptr");
  const py::object shape_ = name("shape"), stride_ = name("stride");
};

}  // namespace fastexit
