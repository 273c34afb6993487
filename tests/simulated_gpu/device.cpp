// A PyTorch device whose memory is host memory, and which keeps CUDA's rules.
//
// Operators run at once, through their CPU kernels. Only copies to and from pinned memory are
// asynchronous: see `Transfer`.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <algorithm>
#include <cstring>
#include <list>
#include <map>
#include <mutex>

namespace {

using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

constexpr auto GPU = c10::DeviceType::PrivateUse1;
constexpr DeviceIndex DEVICES = 8;

// As under CUDA, each thread starts on the default stream of device 0.
thread_local DeviceIndex current_device = 0;
thread_local c10::StreamId current_streams[DEVICES] = {};

DeviceIndex index_of(Device device) { return device.has_index() ? device.index() : current_device; }

Stream stream_on(Device device, c10::StreamId id) {
  return Stream(Stream::UNSAFE, Device(GPU, index_of(device)), id);
}

Stream current_stream(Device device) { return stream_on(device, current_streams[index_of(device)]); }

// Memory

struct Block {
  size_t size;
  DeviceIndex device;  // or PINNED
};
constexpr DeviceIndex PINNED = -1;

// Never destroyed: tensors are still freed while the process exits.
auto& blocks_lock = *new std::mutex;
auto& blocks = *new std::map<const char*, Block>;
c10::CachingAllocator::Stat usage[DEVICES];

void release(void* data) {
  std::lock_guard guard(blocks_lock);
  Block block = blocks.extract(static_cast<char*>(data)).mapped();
  if (block.device != PINNED) usage[block.device].decrease(block.size);
  std::free(data);
}

c10::DataPtr allocate_block(size_t size, DeviceIndex device) {
  Device owner = device == PINNED ? Device(c10::kCPU) : Device(GPU, device);
  if (!size) return {nullptr, owner};
  void* data = nullptr;
  TORCH_CHECK_WITH(OutOfMemoryError, !posix_memalign(&data, device == PINNED ? 4096 : 512, size),
                   "cannot allocate ", size, " bytes");
  // NaN in every float type, where a fresh page would be zeros. DeepSpeed's default buckets take
  // gigabytes, of which a test's model uses the start.
  std::memset(data, 0xFF, std::min<size_t>(size, 1 << 26));
  std::lock_guard guard(blocks_lock);
  blocks[static_cast<char*>(data)] = {size, device};
  if (device != PINNED) usage[device].increase(size);
  return {data, data, release, owner};
}

bool is_pinned(const void* data) {
  std::lock_guard guard(blocks_lock);
  auto block = blocks.upper_bound(static_cast<const char*>(data));
  if (block == blocks.begin()) return false;
  --block;
  return block->second.device == PINNED && data < block->first + block->second.size;
}

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override { return allocate_block(size, PINNED); }
  void copy_data(void* to, const void* from, size_t n) const override { std::memcpy(to, from, n); }
};

struct DeviceAllocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t size) override { return allocate_block(size, current_device); }
  void copy_data(void* to, const void* from, size_t n) const override { std::memcpy(to, from, n); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, Stream) override {}
  void resetAccumulatedStats(DeviceIndex) override {}
  void resetPeakStats(DeviceIndex device) override { usage[device].reset_peak(); }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex device) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0] = stats.reserved_bytes[0] = usage[device];
    return stats;
  }
};

auto* pinned_allocator = new PinnedAllocator;
auto* device_allocator = new DeviceAllocator;

// The same bytes as a CPU tensor, which keeps them alive.
Tensor host_view(const Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  size_t reach = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(),
                                                  tensor.itemsize(), tensor.storage_offset());
  TORCH_CHECK(reach <= storage.nbytes(), "illegal memory access: the tensor's storage was freed");
  c10::DataPtr data(storage.mutable_data(), new c10::Storage(storage),
                    [](void* held) { delete static_cast<c10::Storage*>(held); }, c10::kCPU);
  c10::Storage shared(c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(data),
                      c10::GetCPUAllocator(), /*resizable=*/true);
  Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      std::move(shared), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                    tensor.storage_offset());
  return view;
}

// Streams

// A vector clock: for each stream, how many of its transfers are known to be over.
using Clock = std::map<std::pair<DeviceIndex, c10::StreamId>, int64_t>;

// A non-blocking copy that the host has not waited for. A download reaches pinned memory only when
// it does. An upload is made at once, and its source must be unchanged by then.
struct Transfer {
  Clock::key_type stream;
  int64_t tick;
  bool is_download;
  Tensor pinned;  // dense
  Tensor values;  // with the same strides

  bool is_over_for(Clock& clock) const { return clock[stream] >= tick; }

  bool overlaps(const Tensor& host) const {
    auto *ours = static_cast<const char*>(pinned.const_data_ptr());
    auto *theirs = static_cast<const char*>(host.const_data_ptr());
    return ours < theirs + host.nbytes() && theirs < ours + pinned.nbytes();
  }

  void finish() const {
    if (is_download) std::memcpy(pinned.mutable_data_ptr(), values.const_data_ptr(), pinned.nbytes());
    TORCH_CHECK(!std::memcmp(pinned.const_data_ptr(), values.const_data_ptr(), pinned.nbytes()),
                "race: the host changed pinned memory of shape ", pinned.sizes(),
                " before waiting for a non-blocking copy from it");
  }
};

auto& streams_lock = *new std::recursive_mutex;
auto& clocks = *new std::map<Clock::key_type, Clock>;
auto& transfers = *new std::list<Transfer>;

Clock::key_type key_of(Stream stream) { return {stream.device_index(), stream.id()}; }

template <typename Predicate>
void finish_transfers(Predicate chosen) {
  std::list<Transfer> over;
  for (auto each = transfers.begin(); each != transfers.end();) {
    auto transfer = each++;
    if (chosen(*transfer)) over.splice(over.end(), transfers, transfer);
  }
  for (const Transfer& transfer : over) transfer.finish();
}

void host_waits(Clock& clock) {
  std::lock_guard guard(streams_lock);
  finish_transfers([&](const Transfer& transfer) { return transfer.is_over_for(clock); });
}

void host_waits(Stream stream) {
  std::lock_guard guard(streams_lock);
  host_waits(clocks[key_of(stream)]);
}

void transfer(const Tensor& host, const Tensor& device, bool is_download, bool non_blocking) {
  std::lock_guard guard(streams_lock);
  Stream stream = current_stream(device.device());
  Clock& clock = clocks[key_of(stream)];
  bool dense = host.is_non_overlapping_and_dense();
  bool asynchronous = non_blocking && dense && is_pinned(host.const_data_ptr());
  if (!asynchronous && (is_download || !non_blocking)) host_waits(clock);
  finish_transfers([&](const Transfer& earlier) {
    if (!dense || !(is_download || earlier.is_download) || !earlier.overlaps(host)) return false;
    TORCH_CHECK(earlier.is_over_for(clock), "race: two streams copy the same pinned memory of shape ",
                host.sizes(), ", and neither waits for the other");
    return true;
  });
  Tensor values = asynchronous ? host.clone() : host;
  if (is_download) values.copy_(host_view(device));
  else host_view(device).copy_(values);
  if (asynchronous)
    transfers.push_back({key_of(stream), ++clock[key_of(stream)], is_download, host_view(host), values});
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return GPU; }
  DeviceIndex deviceCount() const noexcept override { return DEVICES; }
  Device getDevice() const override { return {GPU, current_device}; }
  void uncheckedSetDevice(Device device) const noexcept override { current_device = index_of(device); }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < DEVICES, "invalid device ordinal");
    uncheckedSetDevice(device);
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }

  Stream getStream(Device device) const override { return current_stream(device); }
  Stream getDefaultStream(Device device) const override { return stream_on(device, 0); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  Stream getNewStream(Device device, int) const override {
    static std::atomic<c10::StreamId> made;
    return stream_on(device, 1 + made++ % 32);  // PyTorch's pool is as large
  }
  Stream exchangeStream(Stream stream) const override {
    return stream_on(stream.device(), std::exchange(current_streams[stream.device_index()], stream.id()));
  }
  void synchronizeStream(const Stream& stream) const override { host_waits(stream); }
  bool queryStream(const Stream& stream) const override { return host_waits(stream), true; }
  void synchronizeDevice(DeviceIndex device) const override {
    std::lock_guard guard(streams_lock);
    DeviceIndex index = index_of(Device(GPU, device));
    finish_transfers([&](const Transfer& transfer) { return transfer.stream.first == index; });
  }

  // An event is a copy of its stream's clock.
  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    std::lock_guard guard(streams_lock);
    delete static_cast<Clock*>(std::exchange(*event, new Clock(clocks[key_of(stream)])));
  }
  void block(void* event, const Stream& stream) const override {
    std::lock_guard guard(streams_lock);
    Clock& clock = clocks[key_of(stream)];
    if (event)
      for (auto [other, tick] : *static_cast<Clock*>(event)) clock[other] = std::max(clock[other], tick);
  }
  void synchronizeEvent(void* event) const override {
    if (event) host_waits(*static_cast<Clock*>(event));
  }
  bool queryEvent(void* event) const override { return synchronizeEvent(event), true; }
  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Clock*>(event); }
  double elapsedTime(void*, void*, DeviceIndex) const override { return 1; }
};

// The device draws from a generator of its own, which Python seeds.
auto& generator = *new at::Generator;

void swap_generators() {
  at::Generator host = at::detail::getDefaultCPUGenerator();
  Tensor state = host.get_state();
  host.set_state(generator.get_state());
  generator.set_state(state);
}

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return DEVICES; }
  DeviceIndex getCurrentDevice() const override { return current_device; }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator; }
  const at::Generator& getDefaultGenerator(DeviceIndex) const override { return generator; }
  at::Generator getNewGenerator(DeviceIndex) const override { return at::detail::createCPUGenerator(); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    c10::DataPtr data = allocate_block(size, storage.device().index());
    if (size_t kept = std::min(size, storage.nbytes())) std::memcpy(data.get(), storage.data(), kept);
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(size);
  }
};

// Operators

const c10::DispatchKeySet ON_GPU(c10::DispatchKey::PrivateUse1), ON_CPU(c10::DispatchKey::CPU);

Tensor empty(c10::IntArrayRef size, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
             std::optional<Device> device, std::optional<bool> pin,
             std::optional<c10::MemoryFormat> format) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard guard(device.value_or(GPU));
  return at::detail::empty_generic(size, device_allocator, ON_GPU, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride,
                     std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
                     std::optional<Device> device, std::optional<bool> pin) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard guard(device.value_or(GPU));
  return at::detail::empty_strided_generic(size, stride, device_allocator, ON_GPU,
                                           c10::dtype_or_default(dtype));
}

Tensor copy_from(const Tensor& source, const Tensor& target, bool non_blocking) {
  c10::impl::ExcludeDispatchKeyGuard below_autograd(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  if (target.is_cpu()) transfer(target, source, true, non_blocking);
  else if (source.is_cpu()) transfer(source, target, false, non_blocking);
  else host_view(target).copy_(host_view(source));
  return target;
}

Tensor& set_empty(Tensor& tensor) { return tensor.set_(tensor.new_empty({0})); }

void record_stream(Tensor&, Stream) {}

// For `tensor.data = other` across devices, which PyTorch allows between the CPU and CUDA.
bool can_replace_data(const Tensor& tensor, const Tensor& other) {
  auto is_dense = [](const Tensor& t) { return t.layout() == c10::kStrided && !t.is_meta(); };
  return is_dense(tensor) && is_dense(other);
}

template <typename Change>
c10::IValue map_tensors(const c10::IValue& value, Change change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList changed = value.toList().copy();
  for (size_t i = 0; i < changed.size(); ++i) changed.set(i, map_tensors(changed.get(i), change));
  return changed;
}

Device device_of(c10::ArrayRef<c10::IValue> arguments) {
  std::optional<Device> device;
  for (const c10::IValue& value : arguments) {
    if (!device && value.isDevice()) device = value.toDevice();
    map_tensors(value, [&](const Tensor& tensor) {
      if (!device && !tensor.is_cpu()) device = tensor.device();
      return tensor;
    });
  }
  return Device(GPU, index_of(device.value_or(GPU)));
}

// Every other operator: its CPU kernel, on views of the same memory.
void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string& name = schema.name();
  size_t first = stack->size() - schema.arguments().size();
  Device device = device_of(torch::jit::last(*stack, schema.arguments().size()));
  c10::DeviceGuard guard(device);
  const c10::AliasInfo* alias = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  if ((alias && !alias->isWrite()) || name == "aten::set_" || name == "aten::resize_" ||
      name == "aten::is_set_to")
    return op.redispatchBoxed(ON_CPU, stack);  // these read no element

  c10::impl::ExcludeDispatchKeyGuard below_autograd(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  std::vector<std::pair<Tensor, Tensor>> written;  // on the device, and its view
  for (size_t i = 0; i < schema.arguments().size(); ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    bool writes = argument.alias_info() && argument.alias_info()->isWrite();
    c10::IValue& value = (*stack)[first + i];
    if (value.isDevice()) value = Device(c10::kCPU);
    bool indexes = value.isList() && argument.name() == "indices";
    value = map_tensors(value, [&](const Tensor& tensor) {
      if (tensor.is_cpu() && !writes && (indexes || !tensor.dim())) return tensor;
      TORCH_CHECK(tensor.device() == device, "Expected all tensors to be on the same device, but ",
                  name, " found at least two devices, ", device, " and ", tensor.device());
      Tensor view = host_view(tensor);
      if (writes) written.emplace_back(tensor, view);
      return view;
    });
  }
  if (op.hasTag(at::Tag::data_dependent_output) || name == "aten::nonzero")
    host_waits(current_stream(device));
  {
    struct Drawing {
      Drawing() { swap_generators(); }
      ~Drawing() { swap_generators(); }
    };
    std::optional<Drawing> drawing;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) drawing.emplace();
    op.redispatchBoxed(ON_CPU, stack);
  }
  for (auto& [tensor, view] : written) {
    if (view.sizes() == tensor.sizes() && view.strides() == tensor.strides() &&
        view.const_data_ptr() == tensor.const_data_ptr())
      continue;
    host_view(tensor.resize_(view.sizes())).copy_(view.clone());  // an `out` that was resized
  }
  for (size_t i = first; i < stack->size(); ++i) {
    (*stack)[i] = map_tensors((*stack)[i], [&](const Tensor& result) {
      for (auto& [tensor, view] : written)
        if (view.is_same(result)) return tensor;
      Tensor dense = result.is_non_overlapping_and_dense() ? result : result.contiguous();
      Tensor moved = empty_strided(dense.sizes(), dense.strides(), dense.scalar_type(), {}, device, {});
      host_view(moved).copy_(dense);
      return moved;
    });
  }
}

torch::CppFunction on_host() { return torch::CppFunction::makeFromBoxedFunction<run_on_host>(); }

}  // namespace

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY(simulated_gpu, library) {
  c10::SetAllocator(GPU, device_allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  library.def("host_view(Tensor tensor) -> Tensor", host_view);
  library.def("draw_from", [](std::optional<at::Generator> given) { generator = given.value(); });
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) { library.fallback(on_host()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", copy_from);
  library.impl("set_", set_empty);
  library.impl("record_stream", record_stream);
  library.impl("_has_compatible_shallow_copy_type", can_replace_data);
  // An unknown device would get a slower decomposition of these, or none.
  for (const char* name : {"native_layer_norm", "native_group_norm", "convolution", "convolution_backward"})
    library.impl(name, on_host());
}

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) {
  library.impl("_has_compatible_shallow_copy_type", can_replace_data);
}
