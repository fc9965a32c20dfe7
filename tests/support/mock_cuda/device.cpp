// A "cuda:0" for PyTorch's CPU build: host memory and CPU kernels behind CUDA's dispatch key.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <cstring>
#include <mutex>
#include <set>

using namespace c10;

static const Device GPU(kCUDA, 0), HOST(kCPU);

// What autograd and the tensor factories ask of a device. There is one stream, and it is never behind.
struct MockGuard : impl::NoOpDeviceGuardImpl<kCUDA> {
  Device exchangeDevice(Device) const override { return GPU; }
  Device getDevice() const override { return GPU; }
  DeviceIndex deviceCount() const noexcept override { return 1; }
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, GPU); }
  Stream getDefaultStream(Device) const override { return getStream(GPU); }
  Stream getStreamFromGlobalPool(Device, bool) const override { return getStream(GPU); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeDevice(const DeviceIndex) const override {}
  void synchronizeStream(const Stream&) const override {}
};
C10_REGISTER_GUARD_IMPL(CUDA, MockGuard);

// Ordinary memory that is remembered as pinned. FSDP's offload relies on is_pinned().
struct PinnedAllocator : Allocator {
  static inline std::mutex mutex;
  static inline auto& addresses = *new std::set<const void*>;  // never destroyed, as tensors may outlive this file

  DataPtr allocate(size_t bytes) override {
    void* memory = alloc_cpu(bytes);
    std::lock_guard<std::mutex> lock(mutex);
    addresses.insert(memory);
    return {memory, memory, &release, HOST};
  }
  static void release(void* memory) {
    std::lock_guard<std::mutex> lock(mutex);
    addresses.erase(memory);
    free_cpu(memory);
  }
  static bool holds(const void* memory) {
    std::lock_guard<std::mutex> lock(mutex);
    return addresses.count(memory);
  }
  void copy_data(void* target, const void* source, size_t bytes) const override { default_copy_data(target, source, bytes); }
};
static PinnedAllocator pinned_allocator;

namespace at {
// PyTorch looks this class up by name once, during `import torch`.
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* memory) const override { return PinnedAllocator::holds(memory); }
  const Generator& getDefaultGenerator(DeviceIndex) const override { return detail::getDefaultCPUGenerator(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

// Changes the device that a tensor and its storage report. The memory stays where it is.
static void relabel(const at::Tensor& tensor, Device device) {
  TensorImpl* impl = tensor.unsafeGetTensorImpl();
  impl->storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().unsafe_set_device(device);
  bool allowed_changes = impl->allow_tensor_metadata_change();
  impl->set_allow_tensor_metadata_change(true);
  impl->set_storage_keep_dtype(impl->storage());
  impl->set_allow_tensor_metadata_change(allowed_changes);
  impl->_change_backend_component_keys(device);
}

static void find_tensors(const IValue& value, std::vector<at::Tensor>& found) {
  if (value.isTensor() && value.toTensor().defined()) found.push_back(value.toTensor());
  if (value.isList())
    for (const IValue& item : value.toListRef()) find_tensors(item, found);
}

// Every CUDA kernel: relabel the arguments as CPU tensors, run the CPU kernel, and label them and the results CUDA.
static void run_cpu_kernel(const OperatorHandle& op, torch::jit::Stack* stack) {
  static const std::set<std::string> may_mix_devices = {"aten::copy_", "aten::index", "aten::_index_put_impl_"};
  static std::recursive_mutex one_kernel_at_a_time;
  std::lock_guard<std::recursive_mutex> lock(one_kernel_at_a_time);

  const auto& schema = op.schema();
  std::vector<at::Tensor> inputs, on_gpu, on_host, outputs;
  for (auto value = stack->end() - schema.arguments().size(); value != stack->end(); ++value) {
    find_tensors(*value, inputs);
    if (value->isDevice()) *value = HOST;
  }
  for (auto& tensor : inputs) {
    (tensor.is_cuda() ? on_gpu : on_host).push_back(tensor);
    bool is_allowed = tensor.is_cuda() || tensor.dim() == 0 || may_mix_devices.count(schema.name());
    TORCH_CHECK(is_allowed, schema.name(), " mixes cpu and cuda:0");
  }

  for (auto& tensor : on_gpu) relabel(tensor, HOST);
  auto restore_labels = make_scope_exit([&] {
    for (auto& tensor : on_gpu) relabel(tensor, GPU);
  });
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);

  for (auto value = stack->end() - schema.returns().size(); value != stack->end(); ++value) find_tensors(*value, outputs);
  for (auto& output : outputs) {
    auto is_output = [&](const at::Tensor& input) { return input.is_same(output); };
    if (std::none_of(on_host.begin(), on_host.end(), is_output)) on_gpu.push_back(output);
  }
}

TORCH_LIBRARY_IMPL(_, CUDA, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&run_cpu_kernel>()); }
// These have a generic kernel, which the fallback would not replace. A GPU has its own.
TORCH_LIBRARY_IMPL(aten, CUDA, m) {
  for (const char* name : {"copy_", "silu_backward"})
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_cpu_kernel>());
}

// The value with each CUDA tensor replaced by a CPU tensor over the same memory.
static IValue host_alias(const IValue& value) {
  if (value.isList()) {
    auto aliases = value.toList().copy();
    for (size_t index = 0; index < aliases.size(); ++index) aliases.set(index, host_alias(aliases.get(index)));
    return aliases;
  }
  if (!value.isTensor() || !value.toTensor().defined() || !value.toTensor().is_cuda()) return value;
  at::Tensor tensor = value.toTensor();
  auto keep_alive = [tensor](void*) {};
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), keep_alive, tensor.options().device(HOST), HOST);
}

// As on a GPU, bfloat16 operands are summed in float32. Most CPUs also do that ten times faster.
static at::Tensor& mm_out(const at::Tensor& left, const at::Tensor& right, at::Tensor& out) {
  TORCH_CHECK(left.is_cuda() && right.is_cuda() && out.is_cuda(), "aten::mm mixes cpu and cuda:0");
  TORCH_CHECK(left.dtype() == right.dtype() && left.dtype() == out.dtype(), "aten::mm mixes types");
  ScalarType type = left.scalar_type() == kBFloat16 ? kFloat : left.scalar_type();
  host_alias(out).toTensor().copy_(host_alias(left).toTensor().to(type).mm(host_alias(right).toTensor().to(type)));
  return out;
}

static at::Tensor mm(const at::Tensor& left, const at::Tensor& right) {
  at::Tensor out = left.new_empty({left.size(0), right.size(1)});
  return mm_out(left, right, out);
}

TORCH_LIBRARY_IMPL(aten, CUDA, m) {
  m.impl("mm", &mm);
  m.impl("mm.out", &mm_out);
}

// Every collective: gloo works on after the call has returned, so it gets aliases and not relabelled tensors.
static void run_on_gloo(const OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) {
  keys = keys & DispatchKeySet(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);
  if (keys.has(DispatchKey::CUDA)) {
    for (auto value = stack->end() - op.schema().arguments().size(); value != stack->end(); ++value)
      *value = host_alias(*value);
    keys = DispatchKeySet(DispatchKey::CPU);
  }
  op.redispatchBoxed(keys, stack);
}

// The CUDA key has kernels for these already. BackendSelect is the last key before it.
TORCH_LIBRARY_IMPL(c10d, BackendSelect, m) {
  for (const char* name :
       {"allreduce_", "allreduce_coalesced_", "allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_",
        "reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_", "alltoall_", "alltoall_base_",
        "broadcast_", "gather_", "scatter_", "reduce_", "send", "recv_", "barrier"})
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_gloo>());
}

// FSDP frees and refills a storage in place, which the CPU build refuses for CUDA.
extern "C" void resize_storage(StorageImpl* storage, size_t bytes) {
  DataPtr memory = GetCPUAllocator()->allocate(bytes);
  if (size_t kept = std::min(bytes, storage->nbytes()); kept && storage->data()) std::memcpy(memory.get(), storage->data(), kept);
  memory.unsafe_set_device(GPU);
  storage->set_data_ptr_noswap(std::move(memory));
  storage->set_nbytes(bytes);
}
