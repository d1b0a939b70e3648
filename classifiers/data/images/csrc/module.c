/* The extension's functions, which _resize.pyi describes. Each checks its arguments, and then works
 * without the GIL. */
#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <time.h>

#include "native.h"

enum { MAX_SIDE = 1 << 28, WRITABLE = PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE };

/* Whether it has `ndim` dimensions, of which the last three are 3 x h x w bytes. */
static int holds_planes(const Py_buffer *view, int ndim) {
    if (view->ndim != ndim || view->itemsize != 1 || view->len <= 0) return 0;
    const Py_ssize_t *shape = view->shape + ndim - 3;
    return shape[0] == 3 && shape[1] < MAX_SIDE && shape[2] < MAX_SIDE;
}

static Planes planes_of(const Py_buffer *view) {
    return (Planes){view->buf, view->shape[view->ndim - 2], view->shape[view->ndim - 1]};
}

static int as_pixels(const Py_buffer *view, Pixels *pixels) {
    if (view->ndim != 3 || view->itemsize != 1 || view->shape[2] != 3 || view->strides[2] != 1 ||
        (view->strides[1] != 3 && view->shape[1] != 1) || view->shape[0] >= MAX_SIDE ||
        view->shape[1] >= MAX_SIDE)
        return 0;
    *pixels = (Pixels){view->buf, view->shape[0], view->shape[1], view->strides[0]};
    return 1;
}

static PyObject *py_resize(PyObject *self, PyObject *args) {
    PyObject *source, *target;
    Py_buffer src, dst;
    Pixels pixels;
    double box[4];
    int flip, cubic, simd = 1, ok = 0;
    if (!PyArg_ParseTuple(args, "O(dddd)Opp|p", &source, box, box + 1, box + 2, box + 3, &target,
                          &flip, &cubic, &simd) ||
        PyObject_GetBuffer(source, &src, PyBUF_STRIDES) < 0)
        return NULL;
    if (PyObject_GetBuffer(target, &dst, WRITABLE) == 0) {
        if (as_pixels(&src, &pixels) && holds_planes(&dst, 3) && box_fits(&pixels, box)) {
            Py_BEGIN_ALLOW_THREADS
            ok = resample(&pixels, box, planes_of(&dst), flip, cubic, simd);
            Py_END_ALLOW_THREADS
            if (!ok) PyErr_NoMemory();
        } else
            PyErr_SetString(PyExc_ValueError, "expected H x W x 3 bytes, a box in them, 3 x h x w");
        PyBuffer_Release(&dst);
    }
    PyBuffer_Release(&src);
    return ok ? Py_BuildValue("") : NULL;
}

static PyObject *py_operate(PyObject *self, PyObject *args) {
    PyObject *target;
    Py_buffer image;
    double amount;
    int operation, simd = 1, ok = 0;
    if (!PyArg_ParseTuple(args, "Oid|p", &target, &operation, &amount, &simd) ||
        PyObject_GetBuffer(target, &image, WRITABLE) < 0)
        return NULL;
    if (holds_planes(&image, 3) && 0 <= operation && operation < OPERATIONS && isfinite(amount)) {
        Py_BEGIN_ALLOW_THREADS
        ok = operate(planes_of(&image), operation, amount, simd);
        trim_scratch();
        Py_END_ALLOW_THREADS
        if (!ok) PyErr_NoMemory();
    } else
        PyErr_SetString(PyExc_ValueError, "expected 3 x h x w bytes, an operation, a finite amount");
    PyBuffer_Release(&image);
    return ok ? Py_BuildValue("") : NULL;
}

static double thread_seconds(void) {
    struct timespec now = {0};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

static int holds(const Py_buffer *view, size_t count, size_t size) {
    return (size_t)view->len == count * size && (size == 1 || (uintptr_t)view->buf % 8 == 0);
}

static PyObject *py_draw(PyObject *self, PyObject *args) {
    PyObject *target, *result = NULL;
    Py_buffer given, base, blob, places, seeds, done, images;
    Py_ssize_t start, step;
    if (!PyArg_ParseTuple(args, "y*y*y*y*y*Ow*nn", &given, &base, &blob, &places, &seeds, &target,
                          &done, &start, &step))
        return NULL;
    if (PyObject_GetBuffer(target, &images, WRITABLE) == 0) {
        const Settings *settings = given.buf;
        Py_ssize_t count = done.len;
        if (holds_planes(&images, 4) && images.shape[0] == count && 0 <= start && 0 < step &&
            step <= count &&
            holds(&places, count, sizeof(Place)) && holds(&seeds, count, sizeof(uint64_t)) &&
            holds(&given, 1, sizeof(Settings)) && settings->magnitude < BINS && settings->shift >= 0) {
            Names names = {base.buf, blob.buf, base.len, blob.len};
            double seconds;
            Py_BEGIN_ALLOW_THREADS
            seconds = thread_seconds();
            for (Py_ssize_t slot = start; slot < count; slot += step) {
                Planes out = planes_of(&images);
                out.data += slot * 3 * area(out);
                ((uint8_t *)done.buf)[slot] = draw(settings, (const Place *)places.buf + slot, &names,
                                                   ((const uint64_t *)seeds.buf)[slot], out);
                trim_scratch();
            }
            seconds = thread_seconds() - seconds;
            Py_END_ALLOW_THREADS
            result = PyFloat_FromDouble(seconds);
        } else
            PyErr_SetString(PyExc_ValueError, "expected settings, and a place and seed for each slot");
        PyBuffer_Release(&images);
    }
    Py_buffer *views[] = {&given, &base, &blob, &places, &seeds, &done};
    for (int i = 0; i < 6; i++) PyBuffer_Release(views[i]);
    return result;
}

static PyMethodDef methods[] = {{"resize", py_resize, METH_VARARGS, NULL},
                                {"operate", py_operate, METH_VARARGS, NULL},
                                {"draw", py_draw, METH_VARARGS, NULL},
                                {NULL}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_resize", NULL, 0, methods};

PyMODINIT_FUNC PyInit__resize(void) {
    prepare_checksums();
    prepare_huffman();
    PyObject *made = PyModule_Create(&module);
    /* setup.py defines it, and extension.py compares it with the sources. */
    if (made && PyModule_AddStringMacro(made, SOURCE_DIGEST) < 0) Py_CLEAR(made);
    return made;
}
