/* Filling a new dict with keys that are known to be distinct. */
#pragma once
#include <Python.h>

/* Puts the items of two lists in a dict that is fresh from PyDict_New. 0, or -1 with an exception set. */
int pc_dict_append(PyObject *dict, PyObject *keys, PyObject *values);

/* Gives new values to such a dict, which has exactly these keys already, in this order. */
int pc_dict_assign(PyObject *dict, PyObject *keys, PyObject *values);
