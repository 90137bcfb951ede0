/* Registers a library of operators as an ONNX Runtime of some version would, and prints what it answers. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

static unsigned newest;
static void *table[300];

static const char *status(int code, const char *message) { return message; }
static void *succeed(void) { return NULL; }
static void *table_of(unsigned version) { return version <= newest ? table : NULL; }

int main(int count, char **words) {
    void *base[] = {table_of, NULL};
    newest = atoi(words[2]);
    for (int i = 0; i < 300; i++) table[i] = i ? (void *)succeed : (void *)status;
    const char *(*add)(void *, void *) = dlsym(dlopen(words[1], RTLD_NOW), "RegisterCustomOps");
    const char *message = add(NULL, base);
    puts(message ? message : "registered");
    return 0;
}
