/* Preloaded, it makes the machine look as if no provider of libibverbs were installed. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>

void *dlopen(const char *name, int flags) {
    void *(*next)(const char *, int) = dlsym(RTLD_NEXT, "dlopen");
    return next(name && strstr(name, "-rdmav") ? "/nowhere/provider.so" : name, flags);
}
