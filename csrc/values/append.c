/* Most of the time to reduce a large dict goes into building the result, and most of that into the
 * cache misses of comparing each key with those it collides with. Distinct keys need no comparing,
 * but no public function will take our word for it. So on the versions of CPython that this has been
 * tested with, a table of the final size is made through CPython's own header, and entries are written
 * straight into it. PyDict_SetItem does the rest, and on other versions everything. */
#include <patchlevel.h>
#include <pyconfig.h>

#if PY_VERSION_HEX >= 0x030b0000 && PY_VERSION_HEX < 0x030e0000 && !defined(Py_GIL_DISABLED) && !defined(Py_DEBUG) && \
    !defined(PYPY_VERSION)
#define DIRECT
#define Py_BUILD_CORE_MODULE
#endif

#include "values/append.h"

#ifdef DIRECT
#include <internal/pycore_dict.h>
#include <stdbool.h>

enum { AHEAD = 16, PERTURB_SHIFT = 5 };

/* A value that may be part of a cycle goes the usual way until the collector tracks the dict. */
static bool needs_no_tracking(PyObject *dict, PyObject *value) {
    return !PyType_IS_GC(Py_TYPE(value)) || PyObject_GC_IsTracked(dict);
}

static Py_hash_t known_hash(PyObject *key) {
    return PyUnicode_CheckExact(key) ? ((PyASCIIObject *)key)->hash : PyLong_CheckExact(key) ? PyObject_Hash(key) : -1;
}

/* Gives an empty dict the table that it would have grown to, as dictobject.c's new_keys_object makes it. Growing
 * would hash every key into each table on the way. Without the memory for it, the dict grows as usual. */
static void presize(PyDictObject *dict, PyObject *keys) {
    Py_ssize_t count = PyList_GET_SIZE(keys);
    uint8_t log2_size = 8;
    if (count < 128 || count >= 1 << 30) return;
    while (((Py_ssize_t)2 << log2_size) / 3 < count) log2_size++;
    bool strings = PyUnicode_CheckExact(PyList_GET_ITEM(keys, 0));
    uint8_t log2_bytes = log2_size + (log2_size < 16 ? 1 : 2);
    size_t usable = ((size_t)2 << log2_size) / 3, indices = (size_t)1 << log2_bytes;
    size_t size = sizeof(PyDictKeysObject) + indices +
                  usable * (strings ? sizeof(PyDictUnicodeEntry) : sizeof(PyDictKeyEntry));
    PyDictKeysObject *table = (PY_VERSION_HEX < 0x030d0000 ? PyObject_Calloc : PyMem_Calloc)(1, size);
    if (!table) return;
    table->dk_refcnt = 1;
    table->dk_log2_size = log2_size;
    table->dk_log2_index_bytes = log2_bytes;
    table->dk_kind = strings ? DICT_KEYS_UNICODE : DICT_KEYS_GENERAL;
    table->dk_usable = (Py_ssize_t)usable;
    memset(table->dk_indices, 0xff, indices); /* DKIX_EMPTY */
    dict->ma_keys = table;                    /* in place of the empty one, which is static */
}

/* Only tables of 2**8 to 2**31 slots, whose indices are int16 or int32. */
static int append_directly(PyDictObject *dict, PyObject *key, PyObject *value, PyObject *coming) {
    PyDictKeysObject *table = dict->ma_keys;
    Py_hash_t hash = known_hash(key);
    int width = table->dk_log2_index_bytes - table->dk_log2_size;
    if (dict->ma_values || (width != 1 && width != 2) || table->dk_usable <= 0 ||
        hash == -1 || (table->dk_kind != DICT_KEYS_GENERAL && !PyUnicode_CheckExact(key)))
        return 0;
    int16_t *narrow = (int16_t *)table->dk_indices;
    int32_t *wide = (int32_t *)table->dk_indices;
    size_t mask = (size_t)DK_SIZE(table) - 1, slot = (size_t)hash & mask;
    __builtin_prefetch(table->dk_indices + (((size_t)known_hash(coming) & mask) << width), 1);
    for (size_t perturb = (size_t)hash; (width == 1 ? narrow[slot] : wide[slot]) != DKIX_EMPTY;) {
        perturb >>= PERTURB_SHIFT;
        slot = (slot * 5 + perturb + 1) & mask;
    }
    Py_ssize_t entry = table->dk_nentries++;
    if (width == 1) narrow[slot] = (int16_t)entry;
    else wide[slot] = (int32_t)entry;
    if (table->dk_kind == DICT_KEYS_GENERAL)
        DK_ENTRIES(table)[entry] = (PyDictKeyEntry){hash, Py_NewRef(key), Py_NewRef(value)};
    else
        DK_UNICODE_ENTRIES(table)[entry] = (PyDictUnicodeEntry){Py_NewRef(key), Py_NewRef(value)};
    table->dk_usable--;
    dict->ma_used++;
    return 1;
}
#endif

int pc_dict_append(PyObject *dict, PyObject *keys, PyObject *values) {
    Py_ssize_t count = PyList_GET_SIZE(keys);
#ifdef DIRECT
    presize((PyDictObject *)dict, keys);
#endif
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *key = PyList_GET_ITEM(keys, i), *value = PyList_GET_ITEM(values, i);
#ifdef DIRECT
        if (i + 2 * AHEAD < count) __builtin_prefetch(PyList_GET_ITEM(keys, i + 2 * AHEAD), 1);
        if (needs_no_tracking(dict, value) &&
            append_directly((PyDictObject *)dict, key, value, PyList_GET_ITEM(keys, i + AHEAD < count ? i + AHEAD : i)))
            continue;
#endif
        if (PyDict_SetItem(dict, key, value)) return -1;
    }
    return 0;
}

int pc_dict_assign(PyObject *dict, PyObject *keys, PyObject *values) {
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(keys); i++) {
        PyObject *key = PyList_GET_ITEM(keys, i), *value = PyList_GET_ITEM(values, i);
#ifdef DIRECT
        PyDictKeysObject *table = ((PyDictObject *)dict)->ma_keys;
        if (needs_no_tracking(dict, value) && !((PyDictObject *)dict)->ma_values && i < table->dk_nentries) {
            bool general = table->dk_kind == DICT_KEYS_GENERAL;
            PyObject **place = general ? &DK_ENTRIES(table)[i].me_value : &DK_UNICODE_ENTRIES(table)[i].me_value;
            if (key == (general ? DK_ENTRIES(table)[i].me_key : DK_UNICODE_ENTRIES(table)[i].me_key)) {
                Py_SETREF(*place, Py_NewRef(value));
                continue;
            }
        }
#endif
        if (PyDict_SetItem(dict, key, value)) return -1;
    }
    return 0;
}
