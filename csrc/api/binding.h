// Checks a torch tensor, naming the argument in any error, and turns it into a View.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <array>
#include <optional>
#include <sstream>
#include <stdexcept>

#include "api/shape.h"
#include "common/device.h"
#include "common/view.h"

namespace ebbtide {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;

template <typename... Parts>
void require(bool condition, const Parts&... message) {
  if (condition) return;
  std::ostringstream text;
  ((text << "ebbtide: ") << ... << message);
  throw std::runtime_error(text.str());
}

inline void require_success(cudaError_t status) {
  if (status != cudaSuccess) require(false, "CUDA error: ", cudaGetErrorString(status));
}

// A tensor argument, or a view of one. It doesn't keep the memory alive. The tensor must be on the
// device of `anchor`, which is the op's main tensor.
class Argument {
 public:
  Argument(const char* name, const Tensor& tensor, const Tensor& anchor,
           const char* anchor_name = "state")
      : name_(name), type_(tensor.scalar_type()), element_size_(tensor.element_size()) {
    require(tensor.device() == anchor.device(), name, " must be on the same device as ",
            anchor_name);
    const auto sizes = tensor.sizes(), strides = tensor.strides();
    require(sizes.size() <= Shape::kMaxRank, name, " can have at most ", Shape::kMaxRank,
            " dimensions, got ", sizes.size());
    data_ = static_cast<char*>(tensor.data_ptr());
    sizes_ = Shape(std::span(sizes.data(), sizes.size()));
    strides_ = Shape(std::span(strides.data(), strides.size()));
  }

  int rank() const { return sizes_.size(); }
  int64_t size(int axis) const { return sizes_[axis]; }
  ScalarType type() const { return type_; }

  // These four act as torch's views do, on an argument whose shape has been checked. This one is
  // the slice [first : first + count], which stops at the tensor's end.
  Argument rows(int64_t first, int64_t count) const {
    Argument part = *this;
    first = std::min(first, sizes_[0]);
    part.data_ += first * byte_stride(0);
    part.sizes_[0] = std::min(count, sizes_[0] - first);
    return part;
  }

  // Takes the elements of `axis` from `first` on, and reshapes them to `shape`.
  Argument unflattened(int axis, int64_t first, const Shape& shape) const {
    Shape strides = shape;
    int64_t stride = strides_[axis];
    for (int i = shape.size() - 1; i >= 0; stride *= shape[i--]) strides[i] = stride;
    Argument part = *this;
    part.data_ += first * byte_stride(axis);
    part.sizes_ = sizes_.replacing(axis, shape), part.strides_ = strides_.replacing(axis, strides);
    return part;
  }

  Argument squeezed(int axis) const {
    Argument shorter = *this;
    shorter.sizes_ = sizes_.replacing(axis, {}), shorter.strides_ = strides_.replacing(axis, {});
    return shorter;
  }

  Argument transposed(int axis, int other) const {
    Argument swapped = *this;
    std::swap(swapped.sizes_[axis], swapped.sizes_[other]);
    std::swap(swapped.strides_[axis], swapped.strides_[other]);
    return swapped;
  }

  const Argument& shaped(const Shape& expected) const {
    const auto fits = [](int64_t want, int64_t got) { return want == Shape::kAny || want == got; };
    if (!std::ranges::equal(expected, sizes_, fits)) {
      require(false, name_, " must have shape ", expected, ", got ", sizes_);
    }
    return *this;
  }

  const Argument& typed(ScalarType expected, const char* description) const {
    require(type() == expected, name_, " must be ", description, ", got ", type());
    return *this;
  }

  const Argument& int32() const { return typed(ScalarType::Int, "int32"); }

  const Argument& integer() const {
    return type() == ScalarType::Long ? *this : typed(ScalarType::Int, "int32 or int64");
  }

  const Argument& floating() const {
    const ScalarType t = type();
    require(t == ScalarType::Float || t == ScalarType::BFloat16 || t == ScalarType::Half, name_,
            " must be float32, bfloat16 or float16, got ", t);
    return *this;
  }

  // Refuses overlapping elements: each stride must cover the extent of the axes with smaller ones.
  const Argument& writable() const {
    std::array<std::pair<int64_t, int64_t>, Shape::kMaxRank> places;
    size_t count = 0;
    for (int axis = 0; axis < rank(); ++axis) {
      if (sizes_[axis] == 0) return *this;
      if (sizes_[axis] > 1) places[count++] = {strides_[axis], sizes_[axis]};
    }
    const std::span axes(places.data(), count);
    std::ranges::sort(axes);
    int64_t extent = 1;
    for (const auto& [stride, size] : axes) {
      require(stride >= extent, name_, " is written to, so its elements can't share memory");
      extent += stride * (size - 1);
    }
    return *this;
  }

  // The last two axes are dense matrices, each at a multiple of 16 bytes.
  const Argument& aligned_matrices() const {
    const int last = rank() - 1;
    require(strides_[last] == 1 && strides_[last - 1] == sizes_[last], name_,
            " must be contiguous in its last two dimensions");
    return aligned(last - 1);
  }

  // The last axis is dense, and each row is at a multiple of 16 bytes.
  const Argument& aligned_rows() const {
    require(strides_[rank() - 1] == 1, name_, " must be contiguous in its last dimension");
    return aligned(rank() - 1);
  }

  bool has_aligned_rows() const { return strides_[rank() - 1] == 1 && is_aligned(rank() - 1); }

  const Argument& dense() const {
    bool contiguous = true;
    int64_t elements = 1;
    for (int axis = rank() - 1; axis >= 0; elements *= sizes_[axis--]) {
      contiguous &= sizes_[axis] == 1 || strides_[axis] == elements;
    }
    require((contiguous || elements == 0) && reinterpret_cast<uintptr_t>(data_) % 16 == 0, name_,
            " must be contiguous and aligned to 16 bytes");
    return *this;
  }

  template <typename T>
  T* data() const {
    return reinterpret_cast<T*>(data_);
  }

  // Axes that the tensor lacks get stride 0, and those beyond Rank are left out.
  template <int Rank>
  View<Rank> view() const {
    View<Rank> view{data_, {}, dtype()};
    for (int axis = 0; axis < std::min(Rank, rank()); ++axis) view.stride[axis] = byte_stride(axis);
    return view;
  }

 private:
  bool is_aligned(int axes) const {
    uint64_t offsets = reinterpret_cast<uintptr_t>(data_);
    for (int axis = 0; axis < axes; ++axis) offsets |= sizes_[axis] > 1 ? byte_stride(axis) : 0;
    return offsets % 16 == 0;
  }

  const Argument& aligned(int axes) const {
    require(is_aligned(axes), name_, " must have its address and strides aligned to 16 bytes");
    return *this;
  }

  int64_t byte_stride(int axis) const { return strides_[axis] * element_size_; }

  DType dtype() const {
    switch (type()) {
      case ScalarType::BFloat16:
        return DType::kBFloat16;
      case ScalarType::Half:
        return DType::kFloat16;
      case ScalarType::Float8_e4m3fn:
        return DType::kFloat8;
      case ScalarType::Short:
        return DType::kInt16;
      case ScalarType::Int:
        return DType::kInt32;
      case ScalarType::Long:
        return DType::kInt64;
      default:
        return DType::kFloat32;
    }
  }

  const char* name_;
  ScalarType type_;
  int64_t element_size_;
  char* data_;
  Shape sizes_, strides_;
};

using OptionalArgument = std::optional<Argument>;

inline OptionalArgument optional_argument(const char* name, const OptionalTensor& tensor,
                                          const Tensor& anchor) {
  return tensor ? OptionalArgument({name, *tensor, anchor}) : std::nullopt;
}

// Defines an op and its `_check_` counterpart, which stops before the launch. The CPU
// implementation calls the latter, so both devices refuse the same inputs in the same words.
template <typename Library>
void define_with_check(Library& library, const std::string& signature) {
  library.def((signature + " -> ()").c_str());
  library.def(("_check_" + signature + " -> ()").c_str());
}

// Calls run(device, stream) on the tensor's GPU and torch's current stream there.
template <typename Run>
void run_on_device_of(const Tensor& tensor, Run run) {
  const int32_t index = tensor.get_device_index();
  const torch::stable::accelerator::DeviceGuard guard(index);
  Device device;
  require_success(describe_current_device(device));
  require(device.compute != 0,
          "this build has no code for this GPU; reinstall with TORCH_CUDA_ARCH_LIST set to its "
          "compute capability");
  void* stream;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(index, &stream));
  require_success(run(device, static_cast<cudaStream_t>(stream)));
}

}  // namespace ebbtide
