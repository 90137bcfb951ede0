/* A stand-in for the driver. Its one export hands out Python callbacks, so it works only inside a Python process. */
extern int PyGILState_Ensure(void);
extern void PyGILState_Release(int), PyErr_Print(void);
extern void *PyImport_ImportModule(const char *), *PyObject_CallMethod(void *, const char *, const char *, ...);
extern void *PyLong_AsVoidPtr(void *);

#ifndef TOO_OLD
int cuGetProcAddress_v2(const char *name, void **found, int version, unsigned long long flags, void *status) {
    int state = PyGILState_Ensure();
    void *module = PyImport_ImportModule("tests.gpu.stand_in.driver");
    void *address = module ? PyObject_CallMethod(module, "address_of", "s", name) : 0;
    if (!address) PyErr_Print();
    *found = address ? PyLong_AsVoidPtr(address) : 0;
    PyGILState_Release(state);
    return *found ? 0 : 500;
}
#endif
