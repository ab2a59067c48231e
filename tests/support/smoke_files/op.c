/* An extension module that names kernels. It declares its part of Python's stable ABI, so it needs no headers. */
#define JOIN_(a, b) a##b
#define JOIN(a, b) JOIN_(a, b)
#define TEXT_(a) #a
#define TEXT(a) TEXT_(a)

void *PyModule_Create2(void *definition, int abi);
int PyModule_AddStringConstant(void *module, const char *name, const char *value);

void *PyLong_FromLong(long value);

static void *answer(void *module, void *arguments) { return PyLong_FromLong(42); }

static struct {
  const char *name;
  void *call;
  int flags;
  const char *doc;
} methods[2] = {{"answer", answer, 1}};

static struct {
  long references;
  void *base[4];
  const char *name, *doc;
  long size;
  void *methods, *hooks[4];
} definition = {.references = 1, .name = TEXT(OP), .size = -1, .methods = methods};

void *JOIN(PyInit_, OP)(void) {
  void *module = PyModule_Create2(&definition, 3);
  PyModule_AddStringConstant(module, "kernels", KERNELS);
  return module;
}
