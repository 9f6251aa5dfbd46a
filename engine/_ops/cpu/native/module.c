/* The Python binding. Tensors arrive as addresses: kernels.py answers for their shapes and types. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdlib.h>
#include <string.h>

#include "calls.h"

typedef struct {
    const variant *variant;
    team *team;
} context;

#define VARIANTS 4

/* The variants that this processor can run, best first. */
static int supported(const variant **found) {
    int count = 0;
#ifdef HAS_BF16_VARIANT
    if (__builtin_cpu_supports("avx512bf16")) found[count++] = &variant_avx512_bf16;
#endif
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq"))
        found[count++] = &variant_avx512;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        found[count++] = &variant_avx2;
#endif
    found[count++] = &variant_generic;
    return count;
}

static PyObject *variants(PyObject *self, PyObject *unused) {
    const variant *found[VARIANTS];
    PyObject *list = PyList_New(supported(found));
    for (Py_ssize_t i = 0; list && i < PyList_Size(list); i++)
        PyList_SetItem(list, i, Py_BuildValue("sii", found[i]->name, found[i]->lanes, found[i]->depth));
    return list;
}

static void destroy(PyObject *capsule) {
    context *c = PyCapsule_GetPointer(capsule, NULL);
    team_stop(c->team);
    free(c);
}

static PyObject *start(PyObject *self, PyObject *args) {
    const variant *found[VARIANTS];
    int index, threads;
    if (!PyArg_ParseTuple(args, "ii", &index, &threads)) return NULL;
    if (index < 0 || index >= supported(found) || threads < 1)
        return PyErr_Format(PyExc_ValueError, "no variant %d with %d threads", index, threads);
    context *c = malloc(sizeof(context));
    if (!c || !(c->team = team_start(threads))) {
        free(c);
        return PyErr_Format(PyExc_OSError, "cannot start %d kernel threads", threads);
    }
    c->variant = found[index];
    return PyCapsule_New(c, NULL, destroy);
}

static int as_context(PyObject *capsule, void *out) {
    return (*(context **)out = PyCapsule_GetPointer(capsule, NULL)) != NULL;
}

static int address(PyObject *number, void *out) {
    void *pointer = PyLong_AsVoidPtr(number);
    memcpy(out, &pointer, sizeof pointer);
    return pointer || !PyErr_Occurred();
}

static PyObject *limit(PyObject *self, PyObject *args) {
    context *c;
    int threads;
    if (!PyArg_ParseTuple(args, "O&i", as_context, &c, &threads)) return NULL;
    team_limit(c->team, threads);
    Py_RETURN_NONE;
}

/* A call that is kept for later. A tape is a bytearray of them. */
typedef struct {
    void (*run)(context *, void *);
    union {
        linear_call linear;
        norm_call norm;
        swiglu_call swiglu;
        multiply_call multiply_by;
        lora_call lora;
        choose_call choose;
        experts_call experts;
        delta_call delta;
        convolution_call gated_convolution;
        attention_call attention;
    } args;
} call;

static PyObject *run_all(PyObject *capsule, call *calls, long count) {
    context *c;
    if (!as_context(capsule, &c)) return NULL;
    Py_BEGIN_ALLOW_THREADS for (long i = 0; i < count; i++) calls[i].run(c, &calls[i].args);
    Py_END_ALLOW_THREADS Py_RETURN_NONE;
}

/* Given a tape in place of a context, a kernel adds its call to that. */
static PyObject *run_or_record(PyObject *target, call *one) {
    if (!PyByteArray_Check(target)) return run_all(target, one, 1);
    Py_ssize_t size = PyByteArray_Size(target);
    if (PyByteArray_Resize(target, size + sizeof(call))) return NULL;
    memcpy(PyByteArray_AsString(target) + size, one, sizeof(call));
    Py_RETURN_NONE;
}

static PyObject *replay(PyObject *self, PyObject *args) {
    PyObject *capsule, *tape;
    if (!PyArg_ParseTuple(args, "OY", &capsule, &tape)) return NULL;
    return run_all(capsule, (call *)PyByteArray_AsString(tape), PyByteArray_Size(tape) / sizeof(call));
}

#define KERNEL_BINDING(name, call_type, format, ...)                                    \
    static void run_##name(context *c, void *args) { c->variant->name(c->team, args); } \
    static PyObject *name(PyObject *self, PyObject *args) {                             \
        PyObject *target;                                                               \
        call_type a = {0};                                                              \
        if (!PyArg_ParseTuple(args, "O" format, &target, __VA_ARGS__)) return NULL;     \
        return run_or_record(target, &(call){run_##name, .args.name = a});              \
    }
#define AT(field) address, &a.field

KERNEL_BINDING(linear, linear_call, "O&O&O&O&O&llllllO&O&", AT(out), AT(x), AT(w), AT(bias), AT(tiles),
               &a.rows, &a.n, &a.k, &a.kind, &a.accumulate, &a.gelu, AT(order), AT(bands))
KERNEL_BINDING(norm, norm_call, "O&O&O&O&lllff", AT(out), AT(x), AT(w), AT(bias), &a.rows, &a.n,
               &a.accumulate, &a.eps, &a.scale)
KERNEL_BINDING(swiglu, swiglu_call, "O&O&lll", AT(out), AT(x), &a.rows, &a.n, &a.gelu)
KERNEL_BINDING(multiply_by, multiply_call, "O&O&llll", AT(x), AT(by), &a.rows, &a.n, &a.columns, &a.sigmoid)
KERNEL_BINDING(lora, lora_call, "O&O&O&O&O&lllll", AT(out), AT(x), AT(adapters), AT(table), AT(scratch),
               &a.rows, &a.n, &a.k, &a.count, &a.span)
KERNEL_BINDING(choose, choose_call, "O&O&O&lllll", AT(out), AT(logits), AT(bias), &a.rows, &a.count, &a.top,
               &a.groups, &a.top_groups)
KERNEL_BINDING(experts, experts_call, "O&O&O&O&O&O&O&lllllllllll", AT(out), AT(x), AT(scores),
               AT(gate_up), AT(down), AT(scales), AT(scratch), &a.rows, &a.width, &a.inner, &a.count,
               &a.top, &a.gate_up_kind, &a.down_kind, &a.gelu, &a.weighs_inputs, &a.accumulate,
               &a.softmax_over_all)
KERNEL_BINDING(delta, delta_call, "O&O&O&O&O&O&O&O&O&O&O&llllllllllllf", AT(out), AT(x), AT(gates),
               AT(cells), AT(taps), AT(rates), AT(biases), AT(norm), AT(positions), AT(sequences),
               AT(tables), &a.rows, &a.heads, &a.dim, &a.key_heads, &a.key_dim, &a.tap_count,
               &a.table_width, &a.block_stride, &a.cell_stride, &a.block_cells, &a.first_cell,
               &a.state_blocks, &a.eps)
KERNEL_BINDING(gated_convolution, convolution_call, "O&O&O&O&O&O&O&O&lllllll", AT(out), AT(x), AT(cells),
               AT(taps), AT(bias), AT(positions), AT(sequences), AT(tables), &a.rows, &a.n, &a.tap_count,
               &a.table_width, &a.block_stride, &a.write_column, &a.read_column)
KERNEL_BINDING(attention, attention_call, "O&O&O&O&O&O&O&O&O&O&O&O&O&O&O&O&O&O&llllllllllllllff", AT(out),
               AT(qkv), AT(keys), AT(values), AT(cos), AT(sin), AT(cos2), AT(sin2), AT(q_norm), AT(k_norm),
               AT(q_scale), AT(first), AT(last), AT(gaps), AT(positions), AT(sequences), AT(tables),
               AT(starts), &a.rows,
               &a.width, &a.heads, &a.kv_heads, &a.dim, &a.half, &a.table_width, &a.part, &a.parts,
               &a.borrowed, &a.gated, &a.norm_values, &a.norm_after_rope, &a.block_stride, &a.eps, &a.cap)

#define METHOD(name) {#name, name, METH_VARARGS, NULL}
static PyMethodDef methods[] = {
    METHOD(variants), METHOD(start),     METHOD(limit),           METHOD(replay),      METHOD(linear),
    METHOD(norm),     METHOD(swiglu),    METHOD(multiply_by),     METHOD(experts),     METHOD(delta),
    METHOD(attention), METHOD(lora), METHOD(choose), METHOD(gated_convolution), {NULL, NULL, 0, NULL},
};

static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_methods = methods};

PyMODINIT_FUNC PyInit__kernels(void) { return PyModule_Create(&module); }
