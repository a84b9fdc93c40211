// Lets torch believe in one CUDA device, and shows the same memory as that device's or as the host's.
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

namespace at {

// Autograd asks for the device's streams and events. There is no queue, so there is nothing to order.
struct OnlyDevice final : c10::impl::NoOpDeviceGuardImpl<kCUDA> {
  Device getDevice() const override { return {kCUDA, 0}; }
  Device exchangeDevice(Device) const override { return getDevice(); }
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, getDevice()); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream) const noexcept override { return getStream(getDevice()); }
  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
};

struct Driverless final : CUDAHooksInterface {
  explicit Driverless(CUDAHooksArgs) {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  void init() const override {}
};
// Preferred, so that it also wins in a torch that was built with CUDA.
C10_REGISTER_CLASS_WITH_PRIORITY(CUDAHooksRegistry, CUDAHooks, c10::REGISTRY_PREFERRED, Driverless);

Tensor same_view(Storage storage, DispatchKey device, const Tensor& like) {
  Tensor view = detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(device), like.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  return view;
}

// The device's storage owns a reference to the host's, which `on_host` finds again.
Tensor on_device(const Tensor& tensor) {
  auto* owner = new Storage(tensor.storage());
  DataPtr data(owner->mutable_data(), owner, [](void* held) { delete static_cast<Storage*>(held); }, {kCUDA, 0});
  return same_view(Storage(Storage::use_byte_size_t(), owner->nbytes(), std::move(data)), DispatchKey::CUDA, tensor);
}

Tensor on_host(const Tensor& tensor) {
  return same_view(*static_cast<Storage*>(tensor.storage().data_ptr().get_context()), DispatchKey::CPU, tensor);
}

TORCH_LIBRARY(pretend_gpu, library) {
  library.def("on_device", on_device);
  library.def("on_host", on_host);
}

}  // namespace at

// Called after torch's own libraries have loaded, since the last registration counts.
extern "C" void claim_device() { c10::impl::DeviceGuardImplRegistrar(at::kCUDA, new at::OnlyDevice()); }
