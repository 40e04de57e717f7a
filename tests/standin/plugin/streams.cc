// Streams and events. A stream is a queue with a thread. Kernels do not enter it: they wait until it is empty and
// run in the caller's thread, so only collectives, and what is queued behind them, are asynchronous.
#include <sys/syscall.h>
#include <unistd.h>

#include <memory>
#include <thread>

#include "standin.h"

struct C_Stream_st {
 public:
  void push(standin::Job job) {
    standin::Lock lock(mutex_);
    jobs_.push_back(std::move(job));
    if (!started_) std::thread([this] { serve(); }).detach();
    started_ = true;
    changed_.notify_all();
  }

  bool idle() {
    standin::Lock lock(mutex_);
    return jobs_.empty();
  }

  void wait() {
    standin::Lock lock(mutex_);
    changed_.wait(lock, [this] { return jobs_.empty(); });
  }

 private:
  void serve() {
    standin::Lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [this] { return !jobs_.empty(); });
      standin::Job job = std::move(jobs_.front());  // Its place stays taken, so that the stream is busy meanwhile.
      lock.unlock();
      job();
      lock.lock();
      jobs_.pop_front();
      changed_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<standin::Job> jobs_;
  bool started_ = false;
};

namespace standin {

// One recording of an event. Whoever waits for it is not affected when the event is recorded again.
class Recording {
 public:
  void finish() {
    Lock lock(mutex_);
    finished_ = true;
    changed_.notify_all();
  }

  bool idle() {
    Lock lock(mutex_);
    return finished_;
  }

  void wait() {
    Lock lock(mutex_);
    changed_.wait(lock, [this] { return finished_; });
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  bool finished_ = false;
};

}  // namespace standin

struct C_Event_st {
  std::shared_ptr<standin::Recording> latest;
};

namespace standin {
namespace {

C_Stream const default_stream = new C_Stream_st;
std::mutex& streams_mutex = *new std::mutex;
auto& all_streams = *new std::vector<C_Stream>{default_stream};

C_Stream_st& or_default(C_Stream stream) { return stream ? *stream : *default_stream; }

// The time that the caller loses here is communication that nothing hid.
template <class Work>
void stall_on(Work& work) {
  if (work.idle()) return;
  uint64_t start = now_ns();
  work.wait();
  // Another thread, such as the one that uploads batches, holds up no training.
  if (syscall(SYS_gettid) == getpid()) tally("stalled_ns", now_ns() - start);
}

void install_events(C_DeviceInterface& device) {
  device.create_event = [](C_Device, C_Event* event) {
    *event = new C_Event_st;
    return C_SUCCESS;
  };
  device.destroy_event = [](C_Device, C_Event event) {
    delete event;
    return C_SUCCESS;
  };
  device.record_event = [](C_Device, C_Stream stream, C_Event event) {
    event->latest = std::make_shared<Recording>();
    run_in_order(stream, [recording = event->latest] { recording->finish(); });
    return C_SUCCESS;
  };
  device.query_event = [](C_Device, C_Event event) {
    return !event->latest || event->latest->idle() ? C_SUCCESS : C_FAILED;
  };
  device.synchronize_event = [](C_Device, C_Event event) {
    tally_and_tell("sync_event");
    if (auto recording = event->latest) stall_on(*recording);
    return C_SUCCESS;
  };
  device.stream_wait_event = [](C_Device, C_Stream stream, C_Event event) {
    auto recording = event->latest;
    if (recording && !recording->idle()) enqueue(stream, [recording] { recording->wait(); });
    return C_SUCCESS;
  };
}

}  // namespace

void enqueue(C_Stream stream, Job job) { or_default(stream).push(std::move(job)); }

void run_in_order(C_Stream stream, Job job) { or_default(stream).idle() ? job() : enqueue(stream, std::move(job)); }

void wait_for(C_Stream stream) { stall_on(or_default(stream)); }

void wait_for_all_streams() {
  Lock lock(streams_mutex);
  std::vector<C_Stream> streams = all_streams;
  lock.unlock();
  for (C_Stream stream : streams) wait_for(stream);
}

void install_streams(C_DeviceInterface& device) {
  install_events(device);
  device.create_stream = [](C_Device, C_Stream* stream) {
    Lock lock(streams_mutex);
    *stream = all_streams.emplace_back(new C_Stream_st);
    return C_SUCCESS;
  };
  device.destroy_stream = [](C_Device, C_Stream) { return C_SUCCESS; };  // Its thread may still have work.
  device.query_stream = [](C_Device, C_Stream stream) { return or_default(stream).idle() ? C_SUCCESS : C_FAILED; };
  device.stream_add_callback = [](C_Device owner, C_Stream stream, C_Callback callback, void* data) {
    run_in_order(stream, [=, copy = *owner]() mutable {
      C_Status status = C_SUCCESS;
      callback(&copy, stream, data, &status);
    });
    return C_SUCCESS;
  };
  device.synchronize_stream = [](C_Device, C_Stream stream) {
    tally_and_tell("sync_stream");
    wait_for(stream);
    return C_SUCCESS;
  };
  device.synchronize_device = [](C_Device) {
    tally_and_tell("sync_device");
    wait_for_all_streams();
    return C_SUCCESS;
  };
}

}  // namespace standin
