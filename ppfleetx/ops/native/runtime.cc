// Paddle's own OpenMP runtime and oneDNN, reached through addresses that Python looks up.
//
// Nothing is linked: a second OpenMP runtime would bring a second pool to fight for the same cores, and Paddle's wheel
// lacks oneDNN's headers. The declarations below are those of oneDNN 3's C interface.
#include "runtime.h"

#include <signal.h>

#include <array>
#include <atomic>
#include <map>

namespace {

using Handle = void*;
struct Argument {
  int role;
  Handle memory;
};
template <class T>
using Gemm = int(char, char, Index, Index, Index, float, const T*, Index, const T*, Index, float, float*, Index);

#define BORROWED(X)                                                                                    \
  X(GOMP_parallel, void(void (*)(void*), void*, unsigned, unsigned))                                   \
  X(omp_get_thread_num, int())                                                                         \
  X(omp_get_num_threads, int())                                                                        \
  X(omp_get_max_threads, int())                                                                        \
  X(omp_set_num_threads, void(int))                                                                    \
  X(dnnl_get_effective_cpu_isa, int())                                                                 \
  X(dnnl_sgemm, Gemm<void>)                                                                            \
  X(dnnl_gemm_bf16bf16f32, Gemm<void>)                                                                 \
  X(dnnl_engine_create, int(Handle*, int, size_t))                                                     \
  X(dnnl_stream_create, int(Handle*, Handle, unsigned))                                                \
  X(dnnl_memory_desc_create_with_strides, int(Handle*, int, const Index*, int, const Index*))          \
  X(dnnl_memory_desc_destroy, int(Handle))                                                             \
  X(dnnl_memory_create, int(Handle*, Handle, Handle, void*))                                           \
  X(dnnl_memory_set_data_handle, int(Handle, void*))                                                   \
  X(dnnl_memory_destroy, int(Handle))                                                                  \
  X(dnnl_post_ops_create, int(Handle*))                                                                \
  X(dnnl_post_ops_append_sum, int(Handle, float, int32_t, int))                                        \
  X(dnnl_post_ops_destroy, int(Handle))                                                                \
  X(dnnl_primitive_attr_create, int(Handle*))                                                          \
  X(dnnl_primitive_attr_set_post_ops, int(Handle, Handle))                                             \
  X(dnnl_primitive_attr_destroy, int(Handle))                                                          \
  X(dnnl_matmul_primitive_desc_create, int(Handle*, Handle, Handle, Handle, Handle, Handle, Handle))   \
  X(dnnl_primitive_desc_destroy, int(Handle))                                                          \
  X(dnnl_primitive_create, int(Handle*, Handle))                                                       \
  X(dnnl_primitive_execute, int(Handle, Handle, int, const Argument*))                                 \
  X(dnnl_primitive_destroy, int(Handle))

#define DECLARE(name, ...) std::add_pointer_t<__VA_ARGS__> name;
BORROWED(DECLARE)

constexpr int kCpuEngine = 1, kInOrder = 1, kDnnlBfloat16 = 2, kDnnlFloat32 = 3;
constexpr int kRoles[] = {1, 33, 17};  // source, weights, destination
constexpr int kIsaBfloat16 = 0xe7, kIsaAmx = 0xfef;

Handle engine;
Index thread_count = 1;
thread_local bool alone;
bool native_bfloat16, amx;

void check(int status) {
  if (status) throw status == 1 ? kOutOfMemory : kOneDnnFailed;
}

// oneDNN takes its thread count from the calling thread's OpenMP setting.
class ThreadLimit {
 public:
  explicit ThreadLimit(Index threads) : before_(omp_get_max_threads()), changed_(threads != before_) {
    if (changed_) omp_set_num_threads(threads);
  }
  ~ThreadLimit() {
    if (changed_) omp_set_num_threads(before_);
  }

 private:
  int before_;
  bool changed_;
};

// For k above 252, oneDNN's float32 GEMM for AVX and AVX2 moves the stack pointer to the start of a heap buffer. A
// signal's frame would then overwrite whatever lies below it, so no thread takes a signal while it may be in there.
// An alternate stack would help only the handlers that ask for it.
thread_local bool signals_blocked;

// Faults stay unblocked: blocked, they would kill the process without its handler's report.
void block_signals(sigset_t* before) {
  sigset_t signals;
  sigfillset(&signals);
  for (int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP, SIGSYS, SIGABRT}) sigdelset(&signals, fault);
  pthread_sigmask(SIG_BLOCK, &signals, before);
  signals_blocked = true;
}

// The calling thread is the user's, so its signals only wait.
class DeferSignals {
 public:
  DeferSignals() : outermost_(!signals_blocked) {
    if (outermost_) block_signals(&before_);
  }
  ~DeferSignals() {
    if (!outermost_) return;
    signals_blocked = false;
    pthread_sigmask(SIG_SETMASK, &before_, nullptr);
  }

 private:
  bool outermost_;
  sigset_t before_;
};

// What must hold around a call of oneDNN.
class OneDnnCall {
 public:
  explicit OneDnnCall(Index threads) : limit_(threads) {
    // This blocks signals in the workers, which Paddle's own operators may have replaced since the last call.
    if (threads > 1) parallel(threads, [](Index) {});
  }

 private:
  DeferSignals deferred_;
  ThreadLimit limit_;
};

struct Primitive {
  Handle handle = nullptr;
  Argument arguments[3] = {};
};

Primitive create_primitive(Index m, Index n, Index k, std::array<Matrix, 3> operands, bool accumulate) {
  Primitive made;
  Handle layouts[3], attributes, post_ops, description;
  const Index shapes[3][2] = {{m, k}, {k, n}, {m, n}};
  for (int i = 0; i < 3; i++) {
    const Matrix& x = operands[i];
    const Index strides[] = {x.transposed ? 1 : x.stride, x.transposed ? x.stride : 1};
    int type = x.values.type == Array::kBfloat16 ? kDnnlBfloat16 : kDnnlFloat32;
    check(dnnl_memory_desc_create_with_strides(&layouts[i], 2, shapes[i], type, strides));
    made.arguments[i].role = kRoles[i];
    check(dnnl_memory_create(&made.arguments[i].memory, layouts[i], engine, nullptr));
  }
  check(dnnl_primitive_attr_create(&attributes));
  check(dnnl_post_ops_create(&post_ops));
  if (accumulate) check(dnnl_post_ops_append_sum(post_ops, 1, 0, 0));
  check(dnnl_primitive_attr_set_post_ops(attributes, post_ops));
  check(dnnl_matmul_primitive_desc_create(&description, engine, layouts[0], layouts[1], nullptr, layouts[2], attributes));
  check(dnnl_primitive_create(&made.handle, description));
  dnnl_primitive_desc_destroy(description);
  dnnl_post_ops_destroy(post_ops);
  dnnl_primitive_attr_destroy(attributes);
  for (Handle layout : layouts) dnnl_memory_desc_destroy(layout);
  return made;
}

// oneDNN's matmul primitive, compiled for one shape. It must run on the thread that made it.
void run_primitive(Index m, Index n, Index k, Matrix a, Matrix b, Matrix c, bool accumulate, Index threads) {
  constexpr size_t kMostKept = 512;
  thread_local std::map<std::array<Index, 11>, Primitive> kept;
  thread_local Handle stream;
  OneDnnCall call(threads);
  if (!stream) check(dnnl_stream_create(&stream, engine, kInOrder));
  std::array<Index, 11> key{m, n, k, a.stride, b.stride, c.stride, a.transposed, b.transposed, a.values.type,
                            accumulate, threads};
  auto found = kept.find(key);
  if (found == kept.end()) {
    if (kept.size() == kMostKept) {
      for (auto& [_, old] : kept) {
        dnnl_primitive_destroy(old.handle);
        for (Argument& argument : old.arguments) dnnl_memory_destroy(argument.memory);
      }
      kept.clear();
    }
    found = kept.emplace(key, create_primitive(m, n, k, {a, b, c}, accumulate)).first;
  }
  const Primitive& primitive = found->second;
  void* data[] = {a.values.data, b.values.data, c.values.data};
  for (int i = 0; i < 3; i++) check(dnnl_memory_set_data_handle(primitive.arguments[i].memory, data[i]));
  check(dnnl_primitive_execute(primitive.handle, stream, 3, primitive.arguments));
}

void run_gemm(Index m, Index n, Index k, Matrix a, Matrix b, Matrix c, bool accumulate, Index threads) {
  OneDnnCall call(threads);
  auto gemm = a.values.type == Array::kBfloat16 ? dnnl_gemm_bf16bf16f32 : dnnl_sgemm;
  check(gemm(a.transposed ? 'T' : 'N', b.transposed ? 'T' : 'N', m, n, k, 1, a.values.data, a.stride, b.values.data,
             b.stride, accumulate, (float*)c.values.data, c.stride));
}

Matrix widen(Matrix x, Index rows, Index width, float* to) {
  if (x.transposed) std::swap(rows, width);
  for_rows(rows, width, [&](Index row) { copy(x.values + row * x.stride, floats(to + row * width), width); });
  return {floats(to), width, x.transposed};
}

}  // namespace

Index threads_for(Index work) { return alone ? 1 : std::clamp<Index>(work / 16384, 1, thread_count); }
OneThread::OneThread() { alone = true; }
OneThread::~OneThread() { alone = false; }

bool has_bfloat16_products() { return native_bfloat16; }
bool has_amx() { return amx; }

void run_on_threads(Index threads, int (*task)(void*, Index), void* context) {
  struct Job {
    Index parts;
    int (*task)(void*, Index);
    void* context;
    std::atomic<int> status{kDone};
  } job{threads, task, context};
  auto work = [](void* shared) {
    Job& job = *(Job*)shared;
    if (!signals_blocked) block_signals(nullptr);  // OpenMP's workers, for good: the other threads take the signals
    for (Index part = omp_get_thread_num(); part < job.parts; part += omp_get_num_threads())
      if (int status = job.task(job.context, part)) job.status = status;
  };
  DeferSignals deferred;
  if (threads == 1)
    job.status = task(context, 0);
  else
    GOMP_parallel(work, &job, thread_count, 0);  // always the whole team: resizing it is slow
  if (job.status) throw Status(job.status.load());
}

void onednn_multiply(Index m, Index n, Index k, Matrix a, Matrix b, float* c, Index c_stride, bool accumulate) {
  const Matrix out{floats(c), c_stride};
  const Index threads = threads_for(m * n * k / 32) > 1 ? thread_count : 1;
  if (a.values.type == Array::kBfloat16 && !native_bfloat16) {
    Buffer<float> wide_a(m * k), wide_b(k * n);
    run_gemm(m, n, k, widen(a, m, k, wide_a), widen(b, k, n, wide_b), out, accumulate, threads);
  } else if (a.values.type == Array::kBfloat16 && amx) {
    // oneDNN tunes the primitive for AMX. Elsewhere its plain GEMM is as fast, and compiles nothing per shape.
    run_primitive(m, n, k, a, b, out, accumulate, threads);
  } else {
    run_gemm(m, n, k, a, b, out, accumulate, threads);
  }
}

void multiply_tile(Index m, Index n, Index k, Matrix a, Matrix b, float* c, Index c_stride, bool accumulate) {
  if (native_bfloat16 || (dnnl_get_effective_cpu_isa() & 0x27) == 0x27)
    run_primitive(m, n, k, a, b, {floats(c), c_stride}, accumulate, 1);
  else
    run_gemm(m, n, k, a, b, {floats(c), c_stride}, accumulate, 1);
}

// `find` returns the address of a function by name, or null.
EXPORT start(void* (*find)(const char*)) {
#define LOOK_UP(name, ...) \
  if (!(name = (decltype(name))find(#name))) return kOneDnnFailed;
  BORROWED(LOOK_UP)
  int isa = dnnl_get_effective_cpu_isa();
  native_bfloat16 = (isa & kIsaBfloat16) == kIsaBfloat16;
  amx = (isa & kIsaAmx) == kIsaAmx;
  return engine || !dnnl_engine_create(&engine, kCpuEngine, 0) ? kDone : kOneDnnFailed;
}

EXPORT set_threads(Index threads) {
  thread_count = threads;
  return kDone;
}
