// All that the backend asks of Python: lmngr's exceptions, Ctrl-C, and the GIL.
//
// It registers nothing with pybind11, whose private state only code built exactly like PyTorch's can share.
#pragma once

#define PYBIND11_SIMPLE_GIL_MANAGEMENT
#include <torch/csrc/Exceptions.h>

#include "lmtorch.h"
#include <csignal>
#include <sys/syscall.h>
#include <unistd.h>

namespace lmngr
{

// A group's thread may need the GIL to finish a call, so no wait may hold it.
class WithoutGil
{
  public:
    WithoutGil() : saved_(Py_IsInitialized() && PyGILState_Check() ? PyEval_SaveThread() : nullptr)
    {
    }
    WithoutGil(const WithoutGil &) = delete;
    ~WithoutGil()
    {
        if (saved_)
            PyEval_RestoreThread(saved_);
    }

  private:
    PyThreadState *saved_;
};

// Whether Ctrl-C is waiting to raise KeyboardInterrupt. The signal stays pending. A program's own handlers run only
// after the call, as under Gloo, so they may communicate.
inline bool is_interrupted()
{
    if (syscall(SYS_gettid) != getpid() || !Py_IsInitialized())
        return false;
    pybind11::gil_scoped_acquire gil;
    PyObject *module = PyDict_GetItemString(PyImport_GetModuleDict(), "_signal");
    PyObject *handler = module ? PyObject_CallMethod(module, "getsignal", "i", SIGINT) : nullptr;
    PyObject *usual = handler ? PyObject_GetAttrString(module, "default_int_handler") : nullptr;
    bool is_pending = usual && handler == usual && PyOS_InterruptOccurred();
    Py_XDECREF(handler);
    Py_XDECREF(usual);
    PyErr_Clear();
    if (is_pending)
        PyErr_SetInterrupt();
    return is_pending;
}

inline bool is_handling_exception()
{
    if (!Py_IsInitialized())
        return false;
    pybind11::gil_scoped_acquire gil;
    PyObject *type, *value, *traceback;
    PyErr_GetExcInfo(&type, &value, &traceback);
    bool is_handling = type && type != Py_None && !PyErr_GivenExceptionMatches(type, PyExc_SystemExit);
    Py_XDECREF(type);
    Py_XDECREF(value);
    Py_XDECREF(traceback);
    return is_handling;
}

// Throws the lmngr.Error for the status, or KeyboardInterrupt if that is what ended a wait.
[[noreturn]] inline void fail(lmngr_status status, const std::string &message)
{
    pybind11::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() == 0) {
        PyObject *errors = PyImport_ImportModule("lmngr.errors");
        PyObject *text = errors ? PyUnicode_DecodeUTF8(message.data(), Py_ssize_t(message.size()), "replace") : nullptr;
        PyObject *error =
            text ? PyObject_CallMethod(errors, "for_status", "sO", lmngr_status_name(status), text) : nullptr;
        if (error)
            PyErr_SetObject(reinterpret_cast<PyObject *>(Py_TYPE(error)), error);
        Py_XDECREF(error);
        Py_XDECREF(text);
        Py_XDECREF(errors);
    }
    python_error error;
    error.persist();
    throw error;
}

inline void check(lmngr_status status)
{
    if (status != LMNGR_OK)
        fail(status, lmngr_last_error());
}

template <typename... Words> [[noreturn]] void refuse(const Words &...words)
{
    fail(LMNGR_ERR_ARG, c10::str(words...));
}

} // namespace lmngr
