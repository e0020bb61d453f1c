/* Records the status that the process is exiting with, which Python does not tell atexit functions.
 *
 * The interpreter gets it by reading `code` from the SystemExit that has reached the top. That is
 * the only read which no Python frame makes, so a descriptor in place of the attribute can tell. */
#pragma once
#include <Python.h>

static int pc_exit_status;

static PyObject *get_code(PyObject *error, void *unused) {
    (void)unused;
    PyObject *code = ((PySystemExitObject *)error)->code;
    if (!code) code = Py_None;
    if (!PyEval_GetFrame())
        pc_exit_status = PyLong_Check(code) ? (int)(PyLong_AsUnsignedLongMask(code) & 255) : code != Py_None;
    return Py_NewRef(code);
}

static int set_code(PyObject *error, PyObject *code, void *unused) {
    (void)unused;
    Py_XSETREF(((PySystemExitObject *)error)->code, Py_XNewRef(code));
    return 0;
}

#if PY_VERSION_HEX < 0x030C0000
/* Before Python 3.12, sys.exit can end the process without making a SystemExit at all. The function
 * is changed in place, since in sys.exit(main()) it has been looked up long before. */
static _PyCFunctionFast original_exit;

static PyObject *exit_with_instance(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    PyObject *type, *value, *traceback, *result = original_exit(module, arguments, count);
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    PyErr_Restore(type, value, traceback);
    return result;
}

static void make_exit_raise_an_instance(void) {
    PyMethodDef *method = PyModule_GetDef(PyImport_AddModule("sys"))->m_methods;
    while (strcmp(method->ml_name, "exit")) method++;
    original_exit = (_PyCFunctionFast)(void (*)(void))method->ml_meth;
    method->ml_meth = (PyCFunction)(void (*)(void))exit_with_instance;
}
#endif

/* 0, or -1 with an exception set. */
static int pc_watch_exit_status(void) {
    static PyGetSetDef code = {"code", get_code, set_code, "exception code", NULL};
    static int watching;
    if (watching++) return 0;
    PyTypeObject *type = (PyTypeObject *)PyExc_SystemExit;
    PyObject *descriptor = PyDescr_NewGetSet(type, &code);
#if PY_VERSION_HEX < 0x030C0000
    PyObject *attributes = Py_NewRef(type->tp_dict);
    make_exit_raise_an_instance();
#else
    PyObject *attributes = PyType_GetDict(type);
#endif
    int status = descriptor ? PyDict_SetItemString(attributes, "code", descriptor) : -1;
    PyType_Modified(type);
    Py_XDECREF(descriptor);
    Py_DECREF(attributes);
    return status;
}
