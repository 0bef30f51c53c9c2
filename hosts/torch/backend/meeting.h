// Makes a group through a c10d::Store.
#pragma once

#include "python.h"
#include <cstring>
#include <torch/csrc/distributed/c10d/Store.hpp>

namespace lmngr
{

class Meeting
{
  public:
    static lmtorch_group *create_group(c10d::Store &store, int rank, int size, std::chrono::milliseconds timeout)
    {
        Meeting meeting(store);
        const lmtorch_store calls = {&meeting, set, get, remove};
        const lmtorch_group_params params = {rank, size, timeout.count(), &calls, is_interrupted};
        lmtorch_group *group = nullptr;
        lmngr_status status;
        {
            WithoutGil unlocked;
            status = lmtorch_group_create(&params, &group);
        }
        if (status != LMNGR_OK && meeting.failure_)
            std::rethrow_exception(meeting.failure_);
        check(status);
        return group;
    }

  private:
    explicit Meeting(c10d::Store &store) : store_(store)
    {
    }

    // No exception may pass through the library, so the store's is kept until the library has returned.
    template <typename Action> static lmngr_status attempt(void *arg, Action action)
    {
        Meeting &meeting = *static_cast<Meeting *>(arg);
        try {
            return action(meeting.store_) ? LMNGR_OK : LMNGR_PENDING;
        } catch (...) {
            meeting.failure_ = std::current_exception();
            return LMNGR_ERR_SYSTEM;
        }
    }

    static std::string key_of(const char *prefix, int rank)
    {
        return std::string(prefix) + "/" + std::to_string(rank);
    }

    static lmngr_status set(void *arg, const char *prefix, int rank, const void *value, size_t len)
    {
        const auto *bytes = static_cast<const uint8_t *>(value);
        return attempt(arg, [&](c10d::Store &store) {
            store.set(key_of(prefix, rank), std::vector<uint8_t>(bytes, bytes + len));
            return true;
        });
    }

    static lmngr_status get(void *arg, const char *prefix, int first, int count, void *values, size_t len)
    {
        return attempt(arg, [&](c10d::Store &store) {
            std::vector<std::string> keys;
            for (int rank = first; rank < first + count; rank++)
                keys.push_back(key_of(prefix, rank));
            if (!store.check(keys))
                return false;
            if (len == 0)
                return true;
            auto *next = static_cast<char *>(values);
            for (const std::vector<uint8_t> &value : store.multiGet(keys)) {
                if (value.size() != len)
                    return false;
                std::memcpy(next, value.data(), len);
                next += len;
            }
            return true;
        });
    }

    static lmngr_status remove(void *arg, const char *prefix, int rank)
    {
        return attempt(arg, [&](c10d::Store &store) {
            store.deleteKey(key_of(prefix, rank));
            return true;
        });
    }

    c10d::Store &store_;
    std::exception_ptr failure_;
};

} // namespace lmngr
