// Batched I/O on pyzmq's sockets, with one release of the GIL for each batch. pyzmq releases it for each message part.
//
// This module does not link against libzmq. A socket is valid only in the copy of the library that created it, so the
// functions of libzmq's stable C API are resolved at run time, from the copy that pyzmq has loaded.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace py = pybind11;

namespace {

// Constants and types of zmq.h.
constexpr int kDontWait = 1;
constexpr int kSendMore = 2;
constexpr int kSourceFd = 2;
constexpr int kSubscribe = 6;
constexpr int kUnsubscribe = 7;
constexpr short kPollIn = 1;
struct PollItem {
    void* socket;
    int fd;
    short events, revents;
};
struct alignas(void*) RawMessage {
    unsigned char opaque[64];
};

// Up to this size, a copy is cheaper than a wrapper object, and does not pin libzmq's shared receive buffer.
constexpr std::size_t kMaxCopiedPartBytes = 8192;

struct {
    int (*msg_init)(RawMessage*);
    int (*msg_close)(RawMessage*);
    int (*msg_move)(RawMessage*, RawMessage*);
    int (*msg_recv)(RawMessage*, void*, int);
    int (*msg_more)(const RawMessage*);
    int (*msg_get)(const RawMessage*, int);
    void* (*msg_data)(RawMessage*);
    std::size_t (*msg_size)(const RawMessage*);
    int (*send)(void*, const void*, std::size_t, int);
    int (*setsockopt)(void*, int, const void*, std::size_t);
    int (*poll)(PollItem*, int, long);
    int (*get_errno)();
    const char* (*strerror)(int);
} zmq;

void load_libzmq(const py::function& get_symbol_address) {
    const auto resolve = [&](auto& function, const char* name) {
        const auto address = get_symbol_address(name).template cast<std::uintptr_t>();
        function = reinterpret_cast<std::remove_reference_t<decltype(function)>>(address);
    };
    resolve(zmq.msg_init, "zmq_msg_init");
    resolve(zmq.msg_close, "zmq_msg_close");
    resolve(zmq.msg_move, "zmq_msg_move");
    resolve(zmq.msg_recv, "zmq_msg_recv");
    resolve(zmq.msg_more, "zmq_msg_more");
    resolve(zmq.msg_get, "zmq_msg_get");
    resolve(zmq.msg_data, "zmq_msg_data");
    resolve(zmq.msg_size, "zmq_msg_size");
    resolve(zmq.send, "zmq_send");
    resolve(zmq.setsockopt, "zmq_setsockopt");
    resolve(zmq.poll, "zmq_poll");
    resolve(zmq.get_errno, "zmq_errno");
    resolve(zmq.strerror, "zmq_strerror");
}

[[noreturn]] void throw_zmq_error(const std::string& function_name) {
    throw std::runtime_error(function_name + " failed: " + zmq.strerror(zmq.get_errno()));
}

// Owns one received message part.
class MessagePart {
public:
    MessagePart() { zmq.msg_init(&raw_); }
    MessagePart(MessagePart&& other) noexcept : MessagePart() { zmq.msg_move(&raw_, &other.raw_); }
    ~MessagePart() { zmq.msg_close(&raw_); }

    // Replaces the content with the socket's next part. Returns false if none arrives.
    bool receive(void* socket, int flags) {
        while (zmq.msg_recv(&raw_, socket, flags) < 0) {
            if (zmq.get_errno() == EAGAIN) return false;
            if (zmq.get_errno() != EINTR) throw_zmq_error("zmq_msg_recv");
        }
        return true;
    }

    std::string_view get_content() { return {static_cast<const char*>(zmq.msg_data(&raw_)), zmq.msg_size(&raw_)}; }
    bool has_more() const { return zmq.msg_more(&raw_) != 0; }
    int get_source_fd() const { return zmq.msg_get(&raw_, kSourceFd); }

private:
    RawMessage raw_;
};

struct ReceivedMessage {
    std::size_t part_count = 0;  // Includes the discarded parts.
    int source_fd = -1;
};

py::object convert_part(MessagePart& part) {
    const std::string_view content = part.get_content();
    if (content.size() <= kMaxCopiedPartBytes) return py::bytes(content.data(), content.size());
    return py::memoryview(py::cast(std::make_unique<MessagePart>(std::move(part))));
}

using Clock = std::chrono::steady_clock;

// Receives the first part of a message that is queued, or that arrives by `deadline`, rounded up to a millisecond.
bool receive_until(void* socket, MessagePart& part, Clock::time_point deadline) {
    if (part.receive(socket, kDontWait)) return true;
    const auto timeout = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
    PollItem item = {socket, 0, kPollIn, 0};
    return timeout.count() > 0 && zmq.poll(&item, 1, timeout.count()) > 0 && part.receive(socket, kDontWait);
}

py::list receive_batch(std::uintptr_t handle, std::size_t max_messages, std::size_t max_bytes, std::size_t max_parts,
                       int linger_ms) {
    void* const socket = reinterpret_cast<void*>(handle);
    std::vector<ReceivedMessage> messages;
    std::deque<MessagePart> parts;
    {
        py::gil_scoped_release release;
        MessagePart part;
        std::size_t batch_bytes = 0;
        // Only a batch that starts with a backlog lingers, so that a lone message is not delayed.
        const bool has_backlog = part.receive(socket, kDontWait);
        const auto deadline = Clock::now() + std::chrono::milliseconds(has_backlog ? linger_ms : 0);
        bool has_message = has_backlog || part.receive(socket, 0);
        while (has_message) {
            ReceivedMessage& message = messages.emplace_back();
            bool has_more;
            do {
                has_more = part.has_more();
                if (!has_more) message.source_fd = part.get_source_fd();
                batch_bytes += part.get_content().size();
                // A part that is not kept is freed by the next receive.
                if (++message.part_count <= max_parts) parts.push_back(std::move(part));
            } while (has_more && part.receive(socket, kDontWait));
            const bool is_full = messages.size() >= max_messages || batch_bytes >= max_bytes;
            has_message = !is_full && receive_until(socket, part, deadline);
        }
    }
    py::list batch(messages.size());
    auto next_part = parts.begin();
    for (std::size_t message_index = 0; message_index < messages.size(); ++message_index) {
        const ReceivedMessage& message = messages[message_index];
        const std::size_t kept_count = std::min(message.part_count, max_parts);
        py::tuple message_parts(kept_count);
        for (std::size_t part_index = 0; part_index < kept_count; ++part_index) {
            PyTuple_SET_ITEM(message_parts.ptr(), part_index, convert_part(*next_part++).release().ptr());
        }
        py::tuple entry = py::make_tuple(std::move(message_parts), message.part_count, message.source_fd);
        PyList_SET_ITEM(batch.ptr(), message_index, entry.release().ptr());
    }
    return batch;
}

// The views point into the `bytes` of `parts`, which the caller must not modify during the call.
std::vector<std::string_view> view_parts(const py::list& parts, std::size_t parts_per_message) {
    if (parts_per_message == 0 || parts.size() % parts_per_message != 0) {
        throw py::value_error("the length of parts must be a multiple of parts_per_message");
    }
    std::vector<std::string_view> views;
    views.reserve(parts.size());
    for (const py::handle part : parts) {
        if (!PyBytes_Check(part.ptr())) throw py::type_error("each of parts must be bytes");
        views.emplace_back(PyBytes_AS_STRING(part.ptr()), PyBytes_GET_SIZE(part.ptr()));
    }
    return views;
}

// For XPUB and ROUTER sockets, which drop a message instead of blocking when a peer's queue is full.
void send_parts(void* socket, const std::vector<std::string_view>& parts, std::size_t parts_per_message) {
    for (std::size_t index = 0; index < parts.size(); ++index) {
        const int flags = (index + 1) % parts_per_message == 0 ? kDontWait : kDontWait | kSendMore;
        while (zmq.send(socket, parts[index].data(), parts[index].size(), flags) < 0) {
            if (zmq.get_errno() != EINTR) throw_zmq_error("zmq_send");
        }
    }
}

void send_batch(std::uintptr_t handle, const py::list& parts, std::size_t parts_per_message) {
    const auto views = view_parts(parts, parts_per_message);
    py::gil_scoped_release release;
    send_parts(reinterpret_cast<void*>(handle), views, parts_per_message);
}

// A thread-safe sender on an XPUB socket in manual mode, which acknowledges subscriptions to a sync topic, and
// collects those to a request topic for the caller to answer.
//
// A subscription to the empty prefix would also match other subscribers' acknowledgements, so it is replaced by
// subscriptions to `wildcard_prefixes`.
class Publisher {
public:
    Publisher(std::uintptr_t handle, std::string sync_prefix, std::string request_prefix,
              std::vector<std::string> wildcard_prefixes)
        : socket_(reinterpret_cast<void*>(handle)),
          sync_prefix_(std::move(sync_prefix)),
          request_prefix_(std::move(request_prefix)),
          wildcard_prefixes_(std::move(wildcard_prefixes)) {}

    bool send_batch(const py::list& parts) {
        const auto views = view_parts(parts, kPartsPerMessage);
        py::gil_scoped_release release;  // Before locking, so that no thread waits for the GIL with the mutex held.
        const std::lock_guard lock(mutex_);
        if (!socket_) return false;
        apply_subscriptions();
        send_parts(socket_, views, kPartsPerMessage);
        // A send can consume the ZMQ_FD notification of a subscription that arrived in the meantime.
        apply_subscriptions();
        return true;
    }

    py::list take_requests() {
        std::vector<std::string> requests;
        {
            py::gil_scoped_release release;
            const std::lock_guard lock(mutex_);
            requests.swap(requests_);
        }
        py::list topics;
        for (const std::string& request : requests) topics.append(py::bytes(request));
        return topics;
    }

    void detach() {
        py::gil_scoped_release release;
        const std::lock_guard lock(mutex_);
        socket_ = nullptr;
    }

private:
    static constexpr std::size_t kPartsPerMessage = 2;  // Topic and body.
    static constexpr std::size_t kMaxRequests = 256;    // A subscriber repeats a request that is dropped.

    void apply_subscriptions() {
        MessagePart request;
        while (request.receive(socket_, kDontWait)) {
            // A request is one byte, 1 to subscribe or 0 to unsubscribe, followed by the topic prefix.
            const std::string_view content = request.get_content();
            if (content.empty() || (content[0] != 0 && content[0] != 1)) continue;
            const int option = content[0] == 1 ? kSubscribe : kUnsubscribe;
            const std::string_view prefix = content.substr(1);
            if (prefix.empty()) {
                for (const std::string& wildcard_prefix : wildcard_prefixes_) set_option(option, wildcard_prefix);
                continue;
            }
            set_option(option, prefix);
            if (option != kSubscribe) continue;
            if (prefix.substr(0, sync_prefix_.size()) == sync_prefix_) {
                send_parts(socket_, {prefix, ""}, kPartsPerMessage);
            } else if (prefix.substr(0, request_prefix_.size()) == request_prefix_ && requests_.size() < kMaxRequests) {
                requests_.emplace_back(prefix);
            }
        }
    }

    // In manual mode, the option applies to the subscriber whose request was received last.
    void set_option(int option, std::string_view prefix) {
        if (zmq.setsockopt(socket_, option, prefix.data(), prefix.size()) < 0) throw_zmq_error("zmq_setsockopt");
    }

    std::mutex mutex_;
    void* socket_;
    std::vector<std::string> requests_;
    const std::string sync_prefix_;
    const std::string request_prefix_;
    const std::vector<std::string> wildcard_prefixes_;
};

}  // namespace

PYBIND11_MODULE(_zmq_batch, module) {
    using namespace py::literals;

    py::class_<MessagePart>(module, "MessagePart", py::buffer_protocol()).def_buffer([](MessagePart& part) {
        const std::string_view content = part.get_content();
        return py::buffer_info(reinterpret_cast<const std::uint8_t*>(content.data()), content.size());
    });
    py::class_<Publisher>(module, "Publisher")
        .def(py::init<std::uintptr_t, std::string, std::string, std::vector<std::string>>(), "handle"_a,
             "sync_prefix"_a, "request_prefix"_a, "wildcard_prefixes"_a)
        .def("send_batch", &Publisher::send_batch, "parts"_a)
        .def("take_requests", &Publisher::take_requests)
        .def("detach", &Publisher::detach);
    module.def("load_libzmq", &load_libzmq, "get_symbol_address"_a);
    module.def("receive_batch", &receive_batch, "handle"_a, "max_messages"_a, "max_bytes"_a, "max_parts"_a,
               "linger_ms"_a = 0);
    module.def("send_batch", &send_batch, "handle"_a, "parts"_a, "parts_per_message"_a);
}
